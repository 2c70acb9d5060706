//! Selects loom in `sync.rs`, and leaves every feature of tower-ballast off.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-cfg=ballast_loom");
    println!("cargo::rustc-check-cfg=cfg(feature, values(any()))");
}
