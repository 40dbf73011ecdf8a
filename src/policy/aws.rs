//! Which requests to AWS the proxy signs with the user's keys.

use schemars::JsonSchema;
use serde::Deserialize;

/// The variable whose stand-in marks a request to be signed.
pub const KEY_VARIABLE: &str = "AWS_ACCESS_KEY_ID";

#[derive(Debug, Clone, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct AwsScope {
    /// As a signature names them, such as `bedrock` or `s3`.
    pub services: Vec<String>,
    pub regions: Vec<String>,
    /// Of your AWS config. The default is `$AWS_PROFILE`, or else `default`.
    pub profile: Option<String>,
}

impl AwsScope {
    pub fn covers(&self, service: &str, region: &str) -> bool {
        self.services.iter().any(|own| own == service)
            && self.regions.iter().any(|own| own == region)
    }
}
