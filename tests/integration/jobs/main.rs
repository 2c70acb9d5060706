//! Jobs against real servers, other projects' schemas, and a double of lakeFS.

mod lakefs;
mod lakefs_contract;
mod lakefs_double;
mod lakefs_scenario;
mod outgoing_proxy;
mod schemas;
mod servers;
mod site;
mod slurm;

/// A file of reference data: other projects' schemas and examples, which are kept outside this one.
fn reference(name: &str) -> String {
    let path = ballast_tests::repo_root()
        .join("../shared/reference/data")
        .join(name);
    std::fs::read_to_string(&path).unwrap_or_else(|error| panic!("{}: {error}", path.display()))
}
