//! `cargo install`, as someone with no checkout would run it.

use std::path::Path;

use tokio::process::Command;

use crate::manual::find_example;
use crate::support::*;

#[tokio::test]
#[ignore = "needs git and curl; builds paceline"]
async fn the_packaged_crate_and_the_repository_install_a_binary_that_works() {
    let directory = tempfile::tempdir().unwrap();
    let target = Path::new(env!("CARGO_TARGET_TMPDIR")).join("install");
    let script = r#"
        cargo package --locked --no-verify --allow-dirty --manifest-path "$REPOSITORY/Cargo.toml"
        tar -xzf "$CARGO_TARGET_DIR/package/paceline-$VERSION.crate"
        (cd "paceline-$VERSION" && eval "$INSTALL_FROM_PATH --debug --root ../from-crate")
        rm -r "paceline-$VERSION"
        # A repository of its own, since a checkout may be shallow.
        git init -q repository
        git -C "$REPOSITORY" archive HEAD | tar -xC repository
        git -C repository add .
        git -C repository -c user.name=test -c user.email=test@example.com commit -qm test
        eval "$INSTALL_FROM_GIT --debug --root from-git""#;
    let install_from_git = find_example("--git URL").replace("URL", r#""file://$PWD/repository""#);
    let mut install = Command::new("sh");
    install.args(["-ec", script]).current_dir(&directory).env("CARGO_TARGET_DIR", target);
    install.env("REPOSITORY", env!("CARGO_MANIFEST_DIR")).env("VERSION", env!("CARGO_PKG_VERSION"));
    install.env("INSTALL_FROM_PATH", find_example("cargo install --locked --path"));
    run_checked(install.env("INSTALL_FROM_GIT", install_from_git)).await;

    let ca = write_origin_ca(directory.path());
    for root in ["from-crate", "from-git"] {
        let origin = Origin::start_scripted(
            Protocol::H2,
            [build_response(429, &[("retry-after", "1")], "")],
        )
        .await;
        let mut run = build_isolated_command(directory.path().join(root).join("bin/paceline"));
        run.current_dir(&directory).arg("run").arg("--upstream-ca").arg(&ca);
        assert_eq!(run_checked(run.args(["--", "curl", "-fsS", &origin.url("/")])).await, "ok");
    }
}
