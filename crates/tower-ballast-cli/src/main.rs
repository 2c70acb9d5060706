//! The `ballast` command. It exits 0 on success, 1 on a finding or a failure, 2 on a wrong call.

fn main() -> std::process::ExitCode {
    tower_ballast_cli::main()
}
