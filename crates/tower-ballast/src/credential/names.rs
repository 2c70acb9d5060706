//! What a name says about its value. The lists are in lower case and without separators.

use super::Secrecy;

/// Credentials whose names have no telling ending.
#[rustfmt::skip]
const CREDENTIALS: &[&str] = &[
    "auth", "xauth", "token", "xtoken", "sig", "signatureinput", "dpop", "keypairid", "googleaccessid",
    "jsessionid", "phpsessid", "authenticationinfo", "xamznoidcdata", "xamznoidcidentity",
    "xmsclientprincipal", "xforwardedclientcert", "xclientcert", "sslclientcert", "clientcert",
];

/// A name that ends so is a credential, whichever vendor's name comes before it.
#[rustfmt::skip]
const CREDENTIAL_ENDINGS: &[&str] = &[
    "authorization", "authentication", "cookie", "credential", "credentials", "signature", "bearer",
    "password", "passwd", "passphrase", "secret", "jwt", "jwtassertion", "clientassertion",
    "apikey", "accesskey", "accesskeyid", "secretkey", "privatekey", "authkey", "appkey",
    "applicationkey", "subscriptionkey", "functionskey", "licensekey", "masterkey", "rapidapikey",
    "apitoken", "accesstoken", "authtoken", "authorizationtoken", "bearertoken", "idtoken",
    "identitytoken", "refreshtoken", "securitytoken", "privatetoken", "secrettoken", "jobtoken",
    "csrftoken", "xsrftoken", "vaulttoken", "consultoken", "nomadtoken", "githubtoken", "gitlabtoken",
    "hftoken", "clientsecret", "xamzsessiontoken", "awssessiontoken", "s3sessiontoken", "xsessiontoken",
];

/// A name that ends so says what is asked, although it has one of the [`HINTS`].
#[rustfmt::skip]
const ORDINARY_ENDINGS: &[&str] = &[
    "idempotencykey", "idempotencytoken", "partitionkey", "rowkey", "sortkey", "rangekey", "hashkey",
    "shardkey", "routingkey", "orderingkey", "primarykey", "cachekey", "surrogatekey", "objectkey",
    "startkey", "endkey", "dedupkey", "deduplicationkey", "publickey", "websocketkey", "keymarker",
    "maxkeys", "kmskeyid", "kmskeyname", "bucketkeyenabled", "pagetoken", "nexttoken",
    "paginationtoken", "continuationtoken", "skiptoken", "deltatoken", "synctoken", "locktoken",
    "fencingtoken", "clientrequesttoken", "xamznclienttoken", "xmssessiontoken", "wwwauthenticate",
    "proxyauthenticate", "allowcredentials",
];

/// A variable that ends with such a word says where a credential is, and does not hold it.
const PLACES: &[&str] = &["file", "path", "dir", "sock"];

/// Words that make a name doubtful.
#[rustfmt::skip]
const HINTS: &[&str] = &[
    "key", "token", "auth", "authn", "oauth", "session", "sid", "sig", "pass", "pw", "pwd", "otp", "totp",
    "hmac", "sas", "saml", "oidc", "ticket", "assertion", "csrf", "xsrf", "creds", "pat",
];

/// These make a name doubtful even within a word, as in `PGPASSWORD2` or `sessionid`.
#[rustfmt::skip]
const STRONG_HINTS: &[&str] = &[
    "secret", "passw", "passcode", "credential", "signature", "authoriz", "authentic", "bearer", "jwt",
    "apikey", "cookie", "sessionid", "sessid",
];

/// Parameters that some well-known services take their key in, and others use for data.
const DOUBTFUL_PARAMETERS: &[&str] = &["code", "appid"];

/// What comes before a credential's name in the query of a signed URL.
const SIGNERS: &[&str] = &["", "x", "xamz", "xgoog", "aws", "oauth"];

/// A name in lower case, however it was spelled: `X-Api-Key`, `x_api_key` or `xApiKey`.
pub(super) struct Name {
    /// With a space between words.
    spaced: String,
    joined: String,
}

impl Name {
    pub(super) fn new(name: &str) -> Self {
        let mut spaced = String::with_capacity(name.len());
        let mut previous = ' ';
        for letter in name.chars() {
            if previous.is_ascii_lowercase() && letter.is_ascii_uppercase() {
                spaced.push(' ');
            }
            spaced.push(match letter.is_ascii_alphanumeric() {
                true => letter.to_ascii_lowercase(),
                false => ' ',
            });
            previous = letter;
        }
        let joined = spaced.replace(' ', "");
        Self { spaced, joined }
    }

    pub(super) fn joined(&self) -> &str {
        &self.joined
    }

    fn words(&self) -> impl DoubleEndedIterator<Item = &str> {
        self.spaced.split_ascii_whitespace()
    }

    fn ends_with_any(&self, endings: &[&str]) -> bool {
        endings.iter().any(|ending| self.joined.ends_with(ending))
    }

    pub(super) fn hints_at_secret(&self) -> bool {
        let is_hint = |word: &str| {
            let word = word.trim_end_matches(|letter: char| letter.is_ascii_digit());
            HINTS.contains(&word) || word.ends_with("token") || word.ends_with("key")
        };
        self.words().any(is_hint) || STRONG_HINTS.iter().any(|hint| self.joined.contains(hint))
    }

    fn secrecy(&self) -> Secrecy {
        if self.ends_with_any(ORDINARY_ENDINGS) {
            Secrecy::Ordinary
        } else if CREDENTIALS.contains(&self.joined()) || self.ends_with_any(CREDENTIAL_ENDINGS) {
            Secrecy::Credential
        } else if self.hints_at_secret() {
            Secrecy::Unclear
        } else {
            Secrecy::Ordinary
        }
    }

    pub(super) fn as_header(&self) -> Secrecy {
        // `x-amz-meta-signature` and its like are stored with an object, as part of the write.
        match self.words().any(|word| word == "meta") {
            true => self.secrecy().min(Secrecy::Unclear),
            false => self.secrecy(),
        }
    }

    /// Only a whole name is known to be a credential: `new_password` is part of what is asked.
    pub(super) fn as_parameter(&self) -> Secrecy {
        let mut rests = SIGNERS.iter().filter_map(|it| self.joined.strip_prefix(it));
        if rests.any(|rest| CREDENTIALS.contains(&rest) || CREDENTIAL_ENDINGS.contains(&rest)) {
            Secrecy::Credential
        } else if DOUBTFUL_PARAMETERS.contains(&self.joined()) {
            Secrecy::Unclear
        } else {
            self.secrecy().min(Secrecy::Unclear)
        }
    }

    pub(super) fn as_variable(&self) -> Secrecy {
        match self.words().next_back() {
            Some(last) if PLACES.contains(&last) => Secrecy::Ordinary,
            // `MYSQL_PWD`, but not the shell's `PWD`.
            Some("pwd") if self.joined == "pwd" => Secrecy::Ordinary,
            Some("pwd") => Secrecy::Credential,
            _ => self.secrecy(),
        }
    }
}
