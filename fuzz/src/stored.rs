//! A stored HTTP response, as a damaged store might give it.

use http::{Request, Response};
use http_body_util::BodyExt;
use tower_ballast::http::{Body, Http, HttpCodec};
use tower_ballast::idempotency::Codec;

/// What can be read is stored again, and must then stay the same for good.
pub(crate) fn check(input: &[u8]) -> bool {
    let codec = Http::new().server_codec();
    let Some(response) = decode(&codec, input) else {
        return false;
    };
    crate::on_paused_time(async {
        let (first, Some(stored)) = encode(&codec, response).await else {
            return false;
        };
        let second = decode(&codec, &stored).expect("what was stored can be read");
        assert_eq!(second.status(), first.status());
        for (name, value) in second.headers() {
            assert!(first.headers().get_all(name).iter().any(|was| was == value));
        }
        assert!(!second.headers().contains_key("set-cookie"));
        let (second, again) = encode(&codec, second).await;
        assert_eq!(again.map(|again| again.len()), Some(stored.len()));
        let first = first.collect().await.unwrap().to_bytes();
        assert!(input.ends_with(&first));
        assert_eq!(second.collect().await.unwrap().to_bytes(), first);
        true
    })
}

fn decode(codec: &HttpCodec, stored: &[u8]) -> Option<Response<Body>> {
    Codec::<Request<Body>, _>::decode(codec, stored.to_vec()).ok()
}

async fn encode(codec: &HttpCodec, response: Response<Body>) -> (Response<Body>, Option<Vec<u8>>) {
    let (response, ending) = Codec::<Request<Body>, _>::encode(codec, response, 1 << 20).await;
    (response, ending.result().map(<[u8]>::to_vec))
}
