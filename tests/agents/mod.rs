//! Real agents against a scripted model. `.ci/isolated` installs them, and runs these tests in a
//! network namespace that has only loopback.

mod backends;
mod budget_of_asks;
mod claude;
mod each;
mod keys;
mod mcp;
mod model;
mod others;
mod recipe;
mod screens;
mod set_up;
mod settings;
mod several;
mod steering;

use serde_json::{Value, json};

use self::model::{Model, Step};
use crate::harness::World;

const KEY: &str = "dummy-4f9a7c21e8b35d60";

#[derive(Debug, Clone, Copy, PartialEq)]
enum Agent {
    Claude,
    Codex,
    Gemini,
    Opencode,
    Aider,
}

impl Agent {
    /// The user's own settings file.
    fn settings(self) -> &'static str {
        match self {
            Self::Claude => "~/.claude/settings.json",
            Self::Codex => "~/.codex/config.toml",
            Self::Gemini => "~/.gemini/settings.json",
            Self::Opencode => "~/.config/opencode/opencode.json",
            Self::Aider => "~/.aider.conf.yml",
        }
    }

    /// Sets the agent up as a user would, with a dummy key and `own` in its settings.
    fn log_in(self, world: &mut World, steps: Vec<Step>, own: Value) -> Model {
        let model = Model::start(None, steps);
        self.point_at(&model.0.url(""), world, own);
        model
    }

    fn point_at(self, url: &str, world: &mut World, own: Value) {
        let workspace = world.workspace.to_str().unwrap().to_owned();
        let versioned = format!("{url}/v1");
        let (env, mut settings) = match self {
            Self::Claude => {
                let projects = json!({workspace: {"hasTrustDialogAccepted": true}});
                let state = json!({"hasCompletedOnboarding": true, "projects": projects, "mcpServers": own["mcpServers"]});
                world.write("~/.claude.json", &state.to_string());
                (
                    vec![("ANTHROPIC_BASE_URL", url), ("ANTHROPIC_AUTH_TOKEN", KEY)],
                    json!({}),
                )
            }
            Self::Codex => {
                let provider = json!({"name": "scripted", "base_url": versioned, "env_key": "OPENAI_API_KEY", "wire_api": "responses"});
                let settings = json!({"model": "gpt-5.5", "model_provider": "scripted", "model_providers": {"scripted": provider},
                    "projects": {workspace: {"trust_level": "trusted"}}, "notice": {"model_migrations": {"gpt-5.5": "gpt-6-sol"}}});
                (vec![("OPENAI_API_KEY", KEY)], settings)
            }
            Self::Gemini => (
                vec![
                    ("GOOGLE_GEMINI_BASE_URL", url),
                    ("GEMINI_API_KEY", KEY),
                    ("GEMINI_CLI_TRUST_WORKSPACE", "true"),
                ],
                json!({"security": {"auth": {"selectedType": "gemini-api-key"}}, "model": {"name": "gemini-2.5-pro"}}),
            ),
            Self::Opencode => {
                let provider = json!({"npm": "@ai-sdk/openai-compatible", "options": {"baseURL": versioned, "apiKey": "{env:SCRIPTED_KEY}"}, "models": {"m": {}}});
                let settings = json!({ "provider": {"scripted": provider}, "model": "scripted/m"});
                world.config("[env.set]\nnpm_config_offline = 'true'");
                (
                    vec![
                        ("OPENCODE_DISABLE_MODELS_FETCH", "1"),
                        ("SCRIPTED_KEY", KEY),
                    ],
                    settings,
                )
            }
            Self::Aider => (
                vec![
                    ("OPENAI_API_BASE", &*versioned),
                    ("OPENAI_API_KEY", KEY),
                    ("LITELLM_LOCAL_MODEL_COST_MAP", "True"),
                ],
                json!({"model": "openai/gpt-4o", "edit-format": "diff", "gitignore": false, "analytics": false, "show-release-notes": false, "map-tokens": 0}),
            ),
        };
        for (name, value) in env {
            world.set(name, value);
        }
        settings
            .as_object_mut()
            .unwrap()
            .extend(own.as_object().cloned().unwrap_or_default());
        world.write(
            self.settings(),
            &if self == Self::Codex {
                toml::to_string(&settings).unwrap()
            } else {
                settings.to_string()
            },
        );
    }

    /// `chiton` with these flags, the agent, and the agent's words for a prompt with no screen.
    fn headless(self, flags: &[&'static str]) -> Vec<&'static str> {
        let words: &[_] = match self {
            Self::Claude => &["claude", "-p", "Go."],
            Self::Codex => &["codex", "exec", "--skip-git-repo-check", "Go."],
            Self::Gemini => &["gemini", "-p", "Go."],
            Self::Opencode => &["opencode", "run", "Go."],
            Self::Aider => &["aider", "--yes-always", "--message", "Go."],
        };
        [&["chiton"], flags, words].concat()
    }

    fn on_screen(self) -> &'static [&'static str] {
        match self {
            Self::Claude => &["chiton", "claude", "Go."],
            Self::Codex => &["chiton", "codex", "Go."],
            Self::Gemini => &["chiton", "gemini", "-i", "Go."],
            Self::Opencode => &["chiton", "opencode", "--prompt", "Go."],
            Self::Aider => &["chiton", "aider"],
        }
    }

    fn shell(self, command: &str) -> Step {
        match self {
            Self::Codex => Step::call("exec_command", json!({"cmd": command})),
            Self::Gemini => Step::call("run_shell_command", json!({"command": command})),
            Self::Opencode => {
                Step::call("bash", json!({"command": command, "description": "A step"}))
            }
            _ => Step::call("Bash", json!({"command": command})),
        }
    }

    fn create(self, world: &World, name: &str, line: &str) -> Step {
        let path = world.path(name);
        let content = format!("{line}\n");
        match self {
            Self::Claude => Step::call("Write", json!({"file_path": path, "content": content})),
            Self::Codex => Step::call(
                "apply_patch",
                format!("*** Begin Patch\n*** Add File: {name}\n+{content}*** End Patch\n").into(),
            ),
            Self::Gemini => {
                Step::call("write_file", json!({"file_path": path, "content": content}))
            }
            Self::Opencode => Step::call("write", json!({"filePath": path, "content": content})),
            Self::Aider => Step::Say(format!(
                "{name}\n```\n<<<<<<< SEARCH\n=======\n{content}>>>>>>> REPLACE\n```\n"
            )),
        }
    }
}
