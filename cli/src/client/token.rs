//! `tidelog token`.

use std::time::Duration;

use clap::{Args, Subcommand};
use tidelog_client::{CreatedToken, Pattern, Right, Timestamp, Token, TokenSettings};
use tidelog_proto::units::{format_size, parse_duration, parse_size};
use tidelog_proto::{check_name, json};

use super::Actions;
use crate::exit::note;
use crate::output::{cell, print, print_json, text_cell, titled_table};

pub(super) const EXAMPLES: &str = "\
Examples:
  tidelog token create shop --produce orders --max-bytes 10MiB > shop.token
  tidelog token create mail --consume orders --consumer mail --produce orders.mail.group.dlq
  tidelog token create team-a --admin 'a.*' --claim groups=team-a
  tidelog token create deploy --admin '*' --lifetime 30d
  tidelog token rotate shop --overlap 1d > shop.next
  tidelog token create prometheus --monitor '*'
  tidelog token access-key --token-file shop.token > shop.env
  tidelog token revoke shop";

#[derive(Subcommand)]
pub(crate) enum Action {
    /// Make a token and print its secret, which cannot be had again; a PATTERN is a name, or a prefix followed by *
    #[command(after_help = EXAMPLES)]
    Create {
        /// What logs call it
        #[arg(value_parser = token_name)]
        name: String,
        #[command(flatten)]
        settings: Box<Settings>,
    },
    /// Give a token a new secret and print it; the present one works a while longer
    Rotate {
        /// The token's name
        #[arg(value_parser = token_name)]
        name: String,
        /// How long the present secret still works
        #[arg(long, value_name = "DURATION", value_parser = parse_duration, default_value = "1h")]
        overlap: Duration,
    },
    /// List the tokens and what they allow
    List,
    /// Print the credentials with which AWS's SDKs use the SQS API as the token that you call with
    AccessKey,
    /// Remove a token, and end the streams that use it
    Revoke {
        /// The token's name
        #[arg(value_parser = token_name)]
        name: String,
    },
}

#[derive(Args)]
pub(crate) struct Settings {
    #[command(flatten)]
    grants: Grants,
    /// Let it use only these groups and subscriptions
    #[arg(long, value_name = "PATTERN", value_delimiter = ',', value_parser = Pattern::of_consumers)]
    consumer: Vec<Pattern>,
    /// Let it use these transactional ids; a transaction without one needs only the rights for what it does
    #[arg(long, value_name = "PATTERN", value_delimiter = ',', value_parser = Pattern::of_consumers)]
    transactional_id: Vec<Pattern>,
    /// The most requests a second at each broker
    #[arg(long, value_name = "N")]
    max_requests: Option<u64>,
    /// The most bytes a second that it publishes and reads at each broker
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    max_bytes: Option<u64>,
    /// Have it expire this long after it is made, and after each rotation [default: never]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    lifetime: Option<Duration>,
    /// Make no secret, and give its rights to whoever shows an OIDC token with this claim
    #[arg(long, value_name = "NAME=VALUE")]
    claim: Vec<String>,
    /// The same for a client certificate with this DNS name, URI, e-mail address or common name
    #[arg(long, value_name = "NAME")]
    certificate: Vec<String>,
}

impl From<Settings> for TokenSettings {
    fn from(flags: Settings) -> Self {
        Self {
            grants: flags.grants.list(),
            consumers: flags.consumer,
            transactional_ids: flags.transactional_id,
            max_requests: flags.max_requests.unwrap_or_default(),
            max_bytes: flags.max_bytes.unwrap_or_default(),
            lifetime: flags.lifetime,
            claims: flags.claim,
            certificates: flags.certificate,
        }
    }
}

#[derive(Args)]
#[group(required = true, multiple = true)]
pub(crate) struct Grants {
    /// Let it publish to these topics
    #[arg(long, value_name = "PATTERN", value_delimiter = ',')]
    produce: Vec<Pattern>,
    /// Let it read these topics, by itself, in groups and from subscriptions
    #[arg(long, value_name = "PATTERN", value_delimiter = ',')]
    consume: Vec<Pattern>,
    /// Let it do anything with these topics; with * also manage nodes and tokens
    #[arg(long, value_name = "PATTERN", value_delimiter = ',')]
    admin: Vec<Pattern>,
    /// Let it see these topics' settings, lag and counts, and no message; with * also metrics
    #[arg(long, value_name = "PATTERN", value_delimiter = ',')]
    monitor: Vec<Pattern>,
}

impl Grants {
    fn list(self) -> Vec<(Right, Pattern)> {
        let Self { produce, consume, admin, monitor } = self;
        let by_right =
            [(Right::Produce, produce), (Right::Consume, consume), (Right::Admin, admin), (Right::Monitor, monitor)];
        by_right.into_iter().flat_map(|(right, all)| all.into_iter().map(move |topics| (right, topics))).collect()
    }
}

impl Actions<Action> {
    pub(super) async fn run(self) -> anyhow::Result<()> {
        let (client, json) = (self.common.connect().await?, self.common.json);
        match self.action {
            Action::Create { name, settings } => tell(&client.create_token(&name, (*settings).into()).await?, json),
            Action::Rotate { name, overlap } => tell(&client.rotate_token(&name, overlap).await?, json),
            Action::List if json => print_json(&json::tokens(&client.tokens().await?)),
            Action::List => {
                let titles = [
                    "NAME",
                    "GRANTS",
                    "CONSUMERS",
                    "TRANSACTIONAL IDS",
                    "REQUESTS/S",
                    "BYTES/S",
                    "CREATED",
                    "EXPIRES",
                    "LOGINS",
                ];
                print(titled_table(titles, client.tokens().await?.into_iter().map(row)))
            }
            Action::AccessKey => match client.access_key().await? {
                key if json => print_json(&json::access_key(&key)),
                key => print(format!(
                    "AWS_ACCESS_KEY_ID={}\nAWS_SECRET_ACCESS_KEY={}",
                    key.access_key_id, key.secret_access_key
                )),
            },
            Action::Revoke { name } => {
                client.revoke_token(&name).await?;
                note(format_args!("Token {name} is revoked."));
                if json { print_json(&serde_json::json!({ "revoked": name })) } else { Ok(()) }
            }
        }
    }
}

fn tell(CreatedToken { token, secret }: &CreatedToken, json: bool) -> anyhow::Result<()> {
    if json {
        print_json(&json::new_token(token.as_ref(), secret))
    } else if secret.is_empty() {
        note(format_args!("The token has no secret. Its rights go to those who log in."));
        Ok(())
    } else {
        print(secret)
    }
}

fn row(Token { name, settings, created_at, expires_at }: Token) -> [String; 9] {
    let settings = settings.unwrap_or_default();
    let grants: Vec<_> = settings.grants.iter().map(|it| format!("{} {}", it.right().name(), it.topics)).collect();
    [
        name,
        grants.join(", "),
        text_cell(&settings.consumers.join(", ")),
        text_cell(&settings.transactional_ids.join(", ")),
        cell(Some(settings.max_requests).filter(|most| *most > 0)),
        cell(Some(settings.max_bytes).filter(|most| *most > 0).map(format_size)),
        cell(created_at.map(Timestamp::from)),
        cell(expires_at.map(Timestamp::from)),
        text_cell(&[settings.claims, settings.certificates].concat().join(", ")),
    ]
}

fn token_name(text: &str) -> tidelog_proto::Result<String> {
    check_name("token", text).map(|()| text.to_owned())
}
