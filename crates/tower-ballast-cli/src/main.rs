//! The `ballast` command. It exits 0 on success, 1 on a finding or a failure, 2 on a wrong call.

/// The proxy frees many requests' memory at a time, which overflows the caches of glibc's allocator.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    tower_ballast_cli::main()
}
