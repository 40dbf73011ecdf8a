//! Pictures that the user drags or pastes in. The gesture is the approval.

use std::path::PathBuf;

use super::Live;
use super::requests::Then;
use crate::approvals::Approval;
use crate::desktop;
use crate::error::Result;
use crate::event::Access;
use crate::policy::grants::Term;
use crate::policy::{Level, shell};
use crate::protocol::Command;
use crate::terminal::Key;
use crate::terminal::input::Input;

const MAX_DRAGGED_BYTES: usize = 8192;
const CTRL_V: Key = Key::Control(0x16);

impl Live {
    /// Looks at input on its way to the agent, and returns what the agent should get for it.
    pub(super) fn let_images_in(&mut self, input: Input) -> Result<Vec<Input>> {
        match &input {
            Input::Pasted(bytes) if self.typing.pasted.len() < MAX_DRAGGED_BYTES => {
                self.typing.pasted.extend(bytes);
            }
            Input::PasteEnd => {
                let text =
                    String::from_utf8_lossy(&std::mem::take(&mut self.typing.pasted)).into_owned();
                for image in self.images_named(&text) {
                    self.request(
                        Command::Grant(Access::read(&image), Approval::exactly(Term::Session)),
                        Then::EndPaste,
                    )?;
                }
                // The agent reads the pictures when the paste ends, so that waits for the grants.
                return Ok(self.requests.admit(input).into_iter().collect());
            }
            // The agent would ask the display for the picture. It takes a pasted path just as well.
            Input::Key(CTRL_V, _) if self.policy.adapter.is_some() => {
                if let Some(image) = desktop::save_clipboard_image(&self.policy, &self.temp) {
                    return Ok(vec![
                        Input::PasteStart,
                        Input::Pasted(image.into_os_string().into_encoded_bytes()),
                        Input::PasteEnd,
                    ]);
                }
            }
            _ => {}
        }
        Ok(vec![input])
    }

    /// A terminal pastes the paths of dragged files, quoted or not. Any other paste opens nothing.
    fn images_named(&self, text: &str) -> Vec<PathBuf> {
        let policy = &self.policy;
        let image = |word: &str| {
            let word = word
                .strip_prefix("file://")
                .map_or(word.into(), |path| path.replace("%20", " "));
            let path = policy.resolve(&word, &policy.places.workspace);
            let kind = path.extension()?.to_str()?.to_lowercase();
            (["png", "jpg", "jpeg", "gif", "webp"].contains(&&*kind) && path.is_file())
                .then_some(path)
        };
        let quoted = || {
            shell::parse(text)?
                .commands
                .concat()
                .iter()
                .map(|word| image(&word.text))
                .collect()
        };
        let mut images = image(text.trim())
            .map(|path| vec![path])
            .or_else(quoted)
            .unwrap_or_default();
        images.retain(|path| policy.judge_read(path, false).level == Level::Ask);
        images
    }
}
