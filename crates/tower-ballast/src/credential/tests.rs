use super::Secrecy::{self, Credential, Ordinary, Unclear};
use super::{header, parameter, variable};

fn assert_all(judge: fn(&str, &[u8]) -> Secrecy, expected: Secrecy, names: &str) {
    for name in names.split_whitespace() {
        assert_eq!(judge(name, b"7"), expected, "{name}");
    }
}

#[test]
fn headers_are_judged_by_their_names() {
    let credentials = "Authorization proxy-authorization cookie set-cookie api-key X-Goog-Api-Key
        x-auth-token x-access-token x-amz-security-token x-amzn-oidc-data x-amzn-oidc-accesstoken
        cf-access-jwt-assertion cf-access-client-secret ocp-apim-subscription-key private-token";
    assert_all(header, Credential, credentials);
    let ordinary = "accept x-author x-keyword idempotency-key x-idempotency-key x-partition-key
        x-amz-server-side-encryption-aws-kms-key-id sec-websocket-key lock-token www-authenticate
        x-ratelimit-remaining-tokens x-amz-content-sha256 x-tenant";
    assert_all(header, Ordinary, ordinary);
    let unclear = "x-key x-device-token mcp-session-id x-amz-meta-signature x-hub-signature-256
        x-amz-server-side-encryption-customer-key x-auth-user";
    assert_all(header, Unclear, unclear);
}

#[test]
fn parameters_are_credentials_only_by_their_whole_names() {
    let credentials =
        "token api_token auth password secret private_token subscription-key jwt apiKey
        API_KEY access_token client_secret sig X-Amz-Signature X-Amz-Credential AWSAccessKeyId";
    assert_all(parameter, Credential, credentials);
    let ordinary = "q keyword author pageToken continuation-token max_tokens max-keys key-marker";
    assert_all(parameter, Ordinary, ordinary);
    let unclear = "key code session sessionid new_password device_token secret_name userkey";
    assert_all(parameter, Unclear, unclear);
}

#[test]
fn a_variable_that_says_where_a_credential_is_does_not_hold_one() {
    let credentials = "AWS_SECRET_ACCESS_KEY PGPASSWORD HF_TOKEN OPENAI_API_KEY MYSQL_PWD";
    assert_all(variable, Credential, credentials);
    let ordinary = "PWD PATH SSH_AUTH_SOCK API_KEY_FILE TOKENIZERS_PARALLELISM MAX_TOKENS";
    assert_all(variable, Ordinary, ordinary);
    assert_all(variable, Unclear, "SIGNING_KEY SLACK_TOKEN DB_PASS");
}

#[test]
fn a_value_can_give_away_a_credential_under_a_plain_name() {
    for (name, value, expected) in [
        ("referer", "https://app.test/?page=2", Ordinary),
        ("referer", "https://app.test/?access_token=x", Credential),
        ("sec-websocket-protocol", "graphql-ws, mqtt", Ordinary),
        ("sec-websocket-protocol", "chat, api-key.x", Unclear),
        ("x-user", "Bearer x", Unclear),
        ("x-user", "eyJhbGciOiJIUzI1NiJ9.e30.c2ln", Unclear),
        ("x-original-uri", "/a?b=1&token=x", Unclear),
        ("content-type", "text/plain; charset=utf-8", Ordinary),
    ] {
        assert_eq!(header(name, value.as_bytes()), expected, "{name}: {value}");
    }
    assert_eq!(parameter("from", b"https://a:b@host/"), Unclear);
    assert_eq!(variable("DB", b"postgres://a:b@host/db"), Credential);
    assert_eq!(variable("DB", b"postgres://a@host:5432/db"), Ordinary);
}

#[cfg(feature = "http-core")]
#[test]
fn a_logged_path_loses_only_the_parameters_that_may_be_credentials() {
    for (path, logged) in [
        ("/a/token=b", "/a/token=b"),
        ("/cart;jsessionid=S", "/cart"),
        ("/a;v=1;token=S;x/b;key=S/c", "/a;v=1;x/b/c"),
        (";/;;", ";/;;"),
    ] {
        assert_eq!(super::path_for_logs(path), logged);
    }
}
