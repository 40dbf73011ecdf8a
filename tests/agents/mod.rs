//! Real agents against a scripted model. `.ci/isolated` installs them, and runs these tests in a
//! network namespace that has only loopback.

mod backends;
mod budget_of_asks;
mod claude;
mod each;
mod further;
mod keys;
mod logins;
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
    Qwen,
    Copilot,
    Pi,
    Kilo,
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
            Self::Qwen => "~/.qwen/settings.json",
            Self::Copilot => "~/.copilot/settings.json",
            Self::Pi => "~/.pi/agent/models.json",
            Self::Kilo => "~/.config/kilo/kilo.json",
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
            Self::Qwen => (
                vec![
                    ("OPENAI_BASE_URL", &*versioned),
                    ("OPENAI_API_KEY", KEY),
                    ("OPENAI_MODEL", "m"),
                ],
                json!({"$version": 4, "security": {"auth": {"selectedType": "openai"}}, "memory": {"enableManagedAutoMemory": false}}),
            ),
            Self::Copilot => {
                world.write(
                    "~/.copilot/config.json",
                    &json!({"trustedFolders": [workspace]}).to_string(),
                );
                let env = vec![
                    ("COPILOT_PROVIDER_BASE_URL", &*versioned),
                    ("COPILOT_PROVIDER_API_KEY", KEY),
                    ("COPILOT_MODEL", "m"),
                    ("COPILOT_OFFLINE", "true"),
                ];
                (env, json!({}))
            }
            Self::Pi => {
                world.write(
                    "~/.pi/agent/settings.json",
                    r#"{"defaultProvider": "scripted", "defaultModel": "m"}"#,
                );
                let provider = json!({"baseUrl": versioned, "api": "openai-completions", "apiKey": "$SCRIPTED_KEY", "models": [{"id": "m"}]});
                (
                    vec![("SCRIPTED_KEY", KEY), ("PI_OFFLINE", "1")],
                    json!({"providers": {"scripted": provider}}),
                )
            }
            Self::Opencode | Self::Kilo => {
                let provider = json!({"npm": "@ai-sdk/openai-compatible", "options": {"baseURL": versioned, "apiKey": "{env:SCRIPTED_KEY}"}, "models": {"m": {}}});
                let mut settings =
                    json!({ "provider": {"scripted": provider}, "model": "scripted/m"});
                if self == Self::Kilo {
                    // Its first start adds these, with a rule that allows every command if there is none for them.
                    settings["$schema"] = "https://app.kilo.ai/config.json".into();
                    settings["permission"] = json!({"bash": {"sudo *": "deny"}});
                }
                world.config("[env.set]\nnpm_config_offline = 'true'");
                (
                    vec![
                        ("OPENCODE_DISABLE_MODELS_FETCH", "1"),
                        ("KILO_DISABLE_MODELS_FETCH", "1"),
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
            Self::Qwen => &["qwen", "-p", "Go."],
            Self::Copilot => &["copilot", "-p", "Go."],
            Self::Pi => &["pi", "-p", "Go."],
            Self::Kilo => &["kilo", "run", "Go."],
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
            Self::Qwen => &["chiton", "qwen", "-i", "Go."],
            Self::Copilot => &["chiton", "copilot", "-i", "Go."],
            Self::Pi => &["chiton", "pi", "Go."],
            Self::Kilo => &["chiton", "kilo", "--prompt", "Go."],
        }
    }

    fn shell(self, command: &str) -> Step {
        match self {
            Self::Codex => Step::call("exec_command", json!({"cmd": command})),
            Self::Pi => Step::call("bash", json!({"command": command})),
            Self::Gemini | Self::Qwen => {
                Step::call("run_shell_command", json!({"command": command}))
            }
            Self::Opencode | Self::Kilo | Self::Copilot => {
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
            Self::Copilot => Step::call("create", json!({"path": path, "file_text": content})),
            Self::Pi => Step::call("write", json!({"path": path, "content": content})),
            Self::Gemini | Self::Qwen => {
                Step::call("write_file", json!({"file_path": path, "content": content}))
            }
            Self::Opencode | Self::Kilo => {
                Step::call("write", json!({"filePath": path, "content": content}))
            }
            Self::Aider => Step::Say(format!(
                "{name}\n```\n<<<<<<< SEARCH\n=======\n{content}>>>>>>> REPLACE\n```\n"
            )),
        }
    }
}
