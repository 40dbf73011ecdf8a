//! How long work tells whoever is watching how far it has come.

pub trait Watcher {
    fn show(&self, stage: &'static str, done: u64, total: u64);
}

#[derive(Clone, Copy)]
pub struct Progress<'a>(Option<&'a dyn Watcher>);

impl<'a> Progress<'a> {
    /// Nobody is watching.
    pub const NONE: Self = Self(None);

    pub fn to(watcher: &'a dyn Watcher) -> Self {
        Self(Some(watcher))
    }

    pub fn report(self, stage: &'static str, done: u64, total: u64) {
        if let Some(watcher) = self.0 {
            watcher.show(stage, done, total);
        }
    }

    /// Reports each of `items` as it is taken. Their number may be only an upper bound.
    pub fn over<I: IntoIterator>(
        self,
        stage: &'static str,
        items: I,
    ) -> impl Iterator<Item = I::Item> + use<'a, I> {
        let items = items.into_iter();
        let (least, most) = items.size_hint();
        let total = most.unwrap_or(least) as u64;
        items.zip(0..).map(move |(item, done)| {
            self.report(stage, done, total);
            item
        })
    }
}
