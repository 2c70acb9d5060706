//! The `OTEL_` variables that say whether spans are sent, and where. The SDK reads the others.

use std::time::Duration;

use url::Url;

use crate::Error;

const SHARED_ENDPOINT: &str = "OTEL_EXPORTER_OTLP_ENDPOINT";

#[derive(Debug, PartialEq)]
pub(crate) struct Collector {
    pub(crate) url: Url,
    pub(crate) grpc: bool,
    pub(crate) timeout: Duration,
    /// A PEM file of the certificates to trust.
    pub(crate) certificate: Option<String>,
    pub(crate) propagates: bool,
}

impl Collector {
    /// `None` if nothing is to be sent. There is no default address.
    pub(crate) fn from_environment(
        read: impl Fn(&str) -> Option<String>,
    ) -> Result<Option<Self>, Error> {
        let read = |name: &str| Some(read(name)?.trim().to_owned()).filter(|text| !text.is_empty());
        let lists = |name: &str, word: &str| {
            read(name).map(|list| {
                list.split(',')
                    .any(|item| item.trim().eq_ignore_ascii_case(word))
            })
        };
        let otlp = |setting: &str| {
            ["TRACES_", ""].into_iter().find_map(|signal| {
                let name = format!("OTEL_EXPORTER_OTLP_{signal}{setting}");
                read(&name).map(|value| (name, value))
            })
        };

        let wanted = lists("OTEL_SDK_DISABLED", "true") != Some(true)
            && lists("OTEL_TRACES_EXPORTER", "otlp") != Some(false);
        let Some((variable, endpoint)) = otlp("ENDPOINT").filter(|_| wanted) else {
            return Ok(None);
        };
        let grpc = match otlp("PROTOCOL") {
            None => false,
            Some((_, protocol)) if protocol.eq_ignore_ascii_case("http/protobuf") => false,
            Some((_, protocol)) if protocol.eq_ignore_ascii_case("grpc") => true,
            Some((name, _)) => {
                return Err(Error::new(format!("{name} takes http/protobuf or grpc")));
            }
        };
        let mut url =
            parse_url(&endpoint, grpc).map_err(|why| Error::new(format!("{variable} {why}")))?;
        if !grpc && variable == SHARED_ENDPOINT {
            url.set_path(&format!("{}/v1/traces", url.path().trim_end_matches('/')));
        }
        let millis = otlp("TIMEOUT").map(|(name, millis)| {
            millis
                .parse::<u32>()
                .map_err(|_| Error::new(format!("{name} takes a number of milliseconds")))
        });
        let millis = millis
            .transpose()?
            .filter(|millis| *millis > 0)
            .unwrap_or(10_000);
        Ok(Some(Self {
            url,
            grpc,
            timeout: Duration::from_millis(millis.into()),
            certificate: otlp("CERTIFICATE").map(|(_, path)| path),
            propagates: lists("OTEL_PROPAGATORS", "tracecontext") != Some(false),
        }))
    }
}

fn parse_url(text: &str, grpc: bool) -> Result<Url, &'static str> {
    let url = Url::parse(text)
        .ok()
        .filter(|url| matches!(url.scheme(), "http" | "https"));
    let url = url.ok_or("takes a URL that starts with http:// or https://")?;
    if !url.username().is_empty() || url.password().is_some() {
        Err("takes no credentials: put them in OTEL_EXPORTER_OTLP_HEADERS")
    } else if grpc && url.scheme() == "https" {
        Err("is https, which needs OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf")
    } else {
        Ok(url)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TRACES_ENDPOINT: &str = "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT";
    const PROTOCOL: &str = "OTEL_EXPORTER_OTLP_PROTOCOL";

    fn url(variables: &[(&str, &str)]) -> Result<Option<String>, String> {
        let read = |name: &str| {
            Some(
                variables
                    .iter()
                    .find(|(known, _)| *known == name)?
                    .1
                    .to_owned(),
            )
        };
        let collector = Collector::from_environment(read).map_err(|error| error.to_string())?;
        Ok(collector.map(|collector| collector.url.into()))
    }

    #[test]
    fn nothing_is_sent_without_an_endpoint_or_when_turned_off() {
        let endpoint = (SHARED_ENDPOINT, "http://collector.invalid");
        assert_eq!(url(&[]), Ok(None));
        assert_eq!(
            url(&[(PROTOCOL, "grpc"), ("OTEL_TRACES_EXPORTER", "otlp")]),
            Ok(None)
        );
        assert_eq!(url(&[(SHARED_ENDPOINT, " ")]), Ok(None));
        assert_eq!(url(&[endpoint, ("OTEL_SDK_DISABLED", "TRUE")]), Ok(None));
        assert_eq!(url(&[endpoint, ("OTEL_TRACES_EXPORTER", "none")]), Ok(None));
        assert!(
            url(&[endpoint, ("OTEL_SDK_DISABLED", "false")])
                .unwrap()
                .is_some()
        );
    }

    #[test]
    fn only_the_shared_http_endpoint_gets_a_path() {
        let shared = (SHARED_ENDPOINT, "http://a.invalid/otlp/");
        let found = |variables| url(variables).unwrap().unwrap();
        let (own, grpc) = (
            [shared, (TRACES_ENDPOINT, "http://b.invalid/in")],
            [shared, (PROTOCOL, "gRPC")],
        );
        assert_eq!(
            found(std::slice::from_ref(&shared)),
            "http://a.invalid/otlp/v1/traces"
        );
        assert_eq!(found(&own), "http://b.invalid/in");
        assert_eq!(found(&grpc), "http://a.invalid/otlp/");
    }

    #[test]
    fn a_bad_value_is_refused_by_name_and_not_repeated() {
        let good = (SHARED_ENDPOINT, "http://a.invalid");
        for bad in [
            (TRACES_ENDPOINT, "hunter2:4318"),
            (TRACES_ENDPOINT, "http://me:hunter2@a.invalid"),
            (PROTOCOL, "hunter2"),
            ("OTEL_EXPORTER_OTLP_TIMEOUT", "hunter2"),
        ] {
            let error = url(&[good, bad]).unwrap_err();
            assert!(
                error.starts_with(bad.0) && !error.contains("hunter2"),
                "{error}"
            );
        }
    }
}
