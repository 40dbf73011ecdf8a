//! Images that the user drags or pastes in. The gesture is the approval.

use std::path::PathBuf;
use std::sync::Arc;

use crate::desktop;
use crate::policy::{Level, Policy, shell};
use crate::terminal::input::Input;

const MAX_DRAGGED_BYTES: usize = 8192;
const EXTENSIONS: [&str; 5] = ["png", "jpg", "jpeg", "gif", "webp"];

pub struct Images {
    policy: Arc<Policy>,
    /// The agent's `TMPDIR`.
    temp: PathBuf,
    /// The start of the paste that is under way.
    pasted: Vec<u8>,
}

impl Images {
    pub fn new(policy: Arc<Policy>, temp: PathBuf) -> Self {
        Self {
            policy,
            temp,
            pasted: Vec::new(),
        }
    }

    pub fn note_pasted(&mut self, bytes: &[u8]) {
        if self.pasted.len() < MAX_DRAGGED_BYTES {
            self.pasted.extend(bytes);
        }
    }

    /// The images that the paste named, and that the agent needs a grant to read.
    pub fn end_paste(&mut self) -> Vec<PathBuf> {
        let pasted = std::mem::take(&mut self.pasted);
        let named = self.named_in(&String::from_utf8_lossy(&pasted));
        let mut images = named.unwrap_or_default();
        images.retain(|path| self.policy.judge_read(path, false).level == Level::Ask);
        images
    }

    /// On Ctrl+V the agent would ask the display for the image. It takes a pasted path just as well.
    pub fn paste_from_clipboard(&self) -> Option<Vec<Input>> {
        self.policy.adapter.as_ref()?;
        let image = desktop::save_clipboard_image(&self.policy, &self.temp)?;
        Some(vec![
            Input::PasteStart,
            Input::Pasted(image.into_os_string().into_encoded_bytes()),
            Input::PasteEnd,
        ])
    }

    /// A terminal pastes the paths of dragged files, quoted or not. Any other paste opens nothing.
    fn named_in(&self, text: &str) -> Option<Vec<PathBuf>> {
        if let Some(path) = self.image_at(text.trim()) {
            return Some(vec![path]);
        }
        let words = shell::parse(text)?.commands.concat();
        words.iter().map(|word| self.image_at(&word.text)).collect()
    }

    fn image_at(&self, word: &str) -> Option<PathBuf> {
        let name = match word.strip_prefix("file://") {
            Some(path) => path.replace("%20", " "),
            None => word.into(),
        };
        let path = self.policy.resolve(&name, &self.policy.places.workspace);
        let extension = path.extension()?.to_str()?.to_lowercase();
        (EXTENSIONS.contains(&&*extension) && path.is_file()).then_some(path)
    }
}
