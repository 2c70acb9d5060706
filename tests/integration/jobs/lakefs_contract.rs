//! Checks requests and replies against the OpenAPI description of lakeFS.

use std::{collections::BTreeMap, sync::LazyLock};

use serde_json::{Value, json};

static API: LazyLock<Value> = LazyLock::new(|| {
    let yaml: serde_yaml_ng::Value =
        serde_yaml_ng::from_str(&crate::reference("lakefs/swagger.yml")).unwrap();
    serde_json::to_value(yaml).unwrap()
});

/// A media type and a body.
pub(crate) type Content<'a> = Option<(&'a str, &'a [u8])>;

pub(crate) struct Operation {
    item: &'static Value,
    spec: &'static Value,
    pub(crate) id: &'static str,
    /// The path's parameters, in order.
    pub(crate) arguments: Vec<String>,
}

impl Operation {
    pub(crate) fn find(method: &str, path: &str) -> Result<Self, String> {
        let given: Vec<_> = path
            .strip_prefix("/api/v1")
            .unwrap_or_default()
            .split('/')
            .collect();
        let matching = API["paths"]
            .as_object()
            .unwrap()
            .iter()
            .filter_map(|(template, item)| {
                let parts: Vec<_> = template.split('/').collect();
                let pairs = || parts.iter().zip(&given);
                let fits = parts.len() == given.len()
                    && pairs().all(|(part, given)| part.starts_with('{') || part == given);
                let spec = item.get(method.to_lowercase()).filter(|_| fits)?;
                let arguments = pairs()
                    .filter(|(part, _)| part.starts_with('{'))
                    .map(|(_, given)| given.to_string())
                    .collect();
                Some(Self {
                    item,
                    spec,
                    id: spec["operationId"].as_str()?,
                    arguments,
                })
            });
        matching
            .min_by_key(|operation| operation.arguments.len())
            .ok_or_else(|| format!("no operation is {method} {path}"))
    }

    pub(crate) fn check_request(
        &self,
        query: &BTreeMap<String, String>,
        body: Content<'_>,
    ) -> Result<(), String> {
        let parameters = [self.item, self.spec]
            .into_iter()
            .flat_map(|owner| owner["parameters"].as_array())
            .flatten()
            .map(resolve);
        let declared: BTreeMap<_, _> = parameters
            .filter(|p| p["in"] == "query")
            .map(|p| (p["name"].as_str().unwrap(), p))
            .collect();
        if let Some((name, _)) = declared
            .iter()
            .find(|(name, p)| p["required"] == true && !query.contains_key(**name))
        {
            return Err(format!("`{name}` is required"));
        }
        for (name, text) in query {
            let schema = &declared
                .get(name.as_str())
                .ok_or(format!("`{name}` is not a parameter"))?["schema"];
            validate(
                schema,
                &if schema["type"] == "string" {
                    json!(text)
                } else {
                    text.parse().unwrap_or_default()
                },
            )?;
        }
        match body {
            None if self.spec["requestBody"]["required"] != true => Ok(()),
            body => check_content(&self.spec["requestBody"], body),
        }
    }

    pub(crate) fn check_reply(&self, status: u16, body: Content<'_>) -> Result<(), String> {
        let replies = &self.spec["responses"];
        let declared = replies
            .get(status.to_string())
            .or(replies.get("default").filter(|_| status >= 500));
        check_content(
            resolve(declared.ok_or(format!("{status} is not a declared reply"))?),
            body,
        )
    }
}

fn check_content(declared: &Value, body: Content<'_>) -> Result<(), String> {
    let Some((media_type, bytes)) = body else {
        return declared
            .get("content")
            .map_or(Ok(()), |_| Err("a body is required".into()));
    };
    let schema = &declared["content"]
        .get(media_type)
        .ok_or(format!("{media_type} is not declared"))?["schema"];
    if media_type != "application/json" {
        return Ok(());
    }
    let value: Value = serde_json::from_slice(bytes).map_err(|error| error.to_string())?;
    // The schemas allow other keys, under which a misspelt optional one would pass.
    let known = &resolve(schema)["properties"];
    match value
        .as_object()
        .into_iter()
        .flat_map(|object| object.keys())
        .find(|key| known.get(key).is_none())
    {
        Some(key) => Err(format!("`{key}` is not a property")),
        None => validate(schema, &value),
    }
}

fn resolve(value: &Value) -> &Value {
    value["$ref"]
        .as_str()
        .map_or(value, |target| API.pointer(&target[1..]).unwrap())
}

fn validate(schema: &Value, value: &Value) -> Result<(), String> {
    let validator = jsonschema::draft4::new(&inlined(schema)).unwrap();
    validator.validate(value).map_err(|error| error.to_string())
}

fn inlined(schema: &Value) -> Value {
    match resolve(schema) {
        Value::Object(members) => members
            .iter()
            .map(|(key, value)| (key.clone(), inlined(value)))
            .collect(),
        Value::Array(items) => items.iter().map(inlined).collect(),
        other => other.clone(),
    }
}

#[test]
#[ignore = "needs the reference data"]
fn the_contract_refuses_what_lakefs_does_not_describe() {
    let json = |text: &'static str| Some(("application/json", text.as_bytes()));
    let query = |name: &str, value: &str| BTreeMap::from([(name.into(), value.into())]);
    let list = Operation::find("GET", "/api/v1/repositories/r/refs/main/objects/ls").unwrap();
    list.check_request(&query("amount", "1000"), None).unwrap();
    list.check_request(&query("amount", "1001"), None)
        .unwrap_err();
    list.check_request(&query("limit", "1"), None).unwrap_err();
    list.check_reply(
        200,
        json(r#"{"results": [], "pagination": {"has_more": false}}"#),
    )
    .unwrap_err();
    list.check_reply(204, None).unwrap_err();
    let commit = Operation::find("POST", "/api/v1/repositories/r/branches/main/commits").unwrap();
    commit
        .check_request(
            &BTreeMap::new(),
            json(r#"{"message": "m", "allowEmpty": true}"#),
        )
        .unwrap_err();
    commit.check_request(&BTreeMap::new(), None).unwrap_err();
}
