//! The JSON Schema for editors, from the same table as the parser.

use serde_json::{Map, Value as Json, json};

use super::breakers;
use super::document::Raw;
use super::key::{Key, Kind, MAX_LIST_ITEMS};
use super::matcher::MATCH_KEYS;
use super::settings::Settings;
use super::values::Value;

const TOKEN: &str = "[A-Za-z0-9!#$%&'*+.^_`|~-]+";
const QUANTITY: &str = r"^\s*([0-9]*\.?[0-9]+\s*[A-Za-zµ]+\s*)+$";

/// A JSON Schema (draft 7) of a policy file, for completion and hints in an editor.
///
/// It describes the usual spelling of each value. The parser accepts a few more, such as other
/// letter case, and also checks the ranges of durations and the rules that span several keys.
pub fn json_schema() -> String {
    let definitions = properties(Settings::KEYS);
    let reference = |name: &String| json!({ "$ref": format!("#/definitions/{name}") });
    let names = definitions.keys();
    let mut service: Map<_, _> = names.map(|name| (name.clone(), reference(name))).collect();

    let mut operation = service.clone();
    operation.retain(|name, _| name != "preset" && name != "proxy");
    let mut matcher = object(properties(MATCH_KEYS));
    matcher["description"] =
        json!("The requests that it applies to. Without it, calls given this name in code.");
    operation.insert("enabled".to_owned(), for_kind(&Kind::Flag));
    operation.insert("match".to_owned(), matcher);

    service.insert("$schema".to_owned(), json!({ "type": "string" }));
    service.insert(
        "operations".to_owned(),
        json!({
            "description": "Other settings for some calls. The first match in the file wins.",
            "type": "object",
            "additionalProperties": object(operation),
        }),
    );
    let mut schema = object(service);
    schema["$schema"] = json!("http://json-schema.org/draft-07/schema#");
    schema["title"] = json!("tower-ballast policy");
    schema["definitions"] = definitions.into();
    // The same text whether or not some other crate turns on serde_json's `preserve_order`.
    schema.sort_all_objects();
    format!("{schema:#}\n")
}

fn object(properties: Map<String, Json>) -> Json {
    json!({ "type": "object", "additionalProperties": false, "properties": properties })
}

fn properties(keys: &[Key]) -> Map<String, Json> {
    keys.iter()
        .map(|key| (key.name.to_owned(), for_key(key)))
        .collect()
}

fn for_key(key: &Key) -> Json {
    let mut schema = for_kind(&key.kind);
    if key.optional && key.kind.keys().is_none() {
        schema = json!({ "anyOf": [schema, { "const": "off" }] });
    }
    schema["description"] = json!(key.doc);
    match key.default.map(|text| key.kind.parse(&Raw::text(text))) {
        Some(Ok(Value::Duration(_) | Value::Size(_))) => schema["default"] = json!(key.default),
        Some(Ok(value)) => schema["default"] = value.to_json(),
        Some(Err(_)) | None => {}
    }
    schema
}

fn for_kind(kind: &Kind) -> Json {
    let text = |pattern: &str| json!({ "type": "string", "pattern": pattern });
    match kind {
        Kind::Flag => json!({ "type": "boolean" }),
        Kind::Count(min, max) => json!({ "type": "integer", "minimum": min, "maximum": max }),
        Kind::Number(min, max) => json!({ "type": "number", "minimum": min, "maximum": max }),
        Kind::Duration(..) | Kind::Size => text(QUANTITY),
        Kind::DurationOr(word) => json!({ "anyOf": [{ "const": word }, text(QUANTITY)] }),
        Kind::Rate | Kind::Quota => {
            json!({ "anyOf": [{ "type": "number", "exclusiveMinimum": 0 }, text("^[0-9. ]+/")] })
        }
        Kind::Url => text("^[A-Za-z][A-Za-z0-9+.-]*://"),
        Kind::Fallbacks => {
            let variable = object(Map::from_iter([("env".to_owned(), for_kind(&Kind::Name))]));
            let keys = [
                ("enabled", for_kind(&Kind::Flag)),
                ("urls", for_kind(&Kind::List(&Kind::Url))),
                ("keep", for_kind(&Kind::List(&Kind::Name))),
                ("remove", for_kind(&Kind::List(&Kind::Name))),
                ("model", for_kind(&Kind::Name)),
                ("forward_credentials", for_kind(&Kind::Flag)),
                (
                    "headers",
                    json!({ "type": "object", "additionalProperties": { "anyOf": [{ "type": "string" }, variable] } }),
                ),
            ];
            json!({ "type": "array", "items": object(Map::from_iter(keys.map(|(name, kind)| (name.to_owned(), kind)))) })
        }
        Kind::Word(words) => json!({ "enum": words }),
        Kind::Code => text("^[A-Za-z0-9_.:/*-]+$"),
        Kind::HeaderName | Kind::AnyHeaderName | Kind::Method => text(&format!("^{TOKEN}$")),
        Kind::PathGlob => text(r"^(/|\*\*)"),
        Kind::Scope => text(&format!("^(none|code|header:{TOKEN})$")),
        Kind::File | Kind::Name | Kind::Restriction => json!({ "type": "string", "minLength": 1 }),
        Kind::Breakers => {
            json!({ "type": "object", "additionalProperties": for_kind(&breakers::section().kind) })
        }
        Kind::List(item) => json!({ "anyOf": [
            { "type": "array", "items": for_kind(item), "maxItems": MAX_LIST_ITEMS },
            for_kind(item),
        ] }),
        Kind::Section(keys) | Kind::OptionalSection(keys) => object(properties(keys)),
    }
}
