//! A log's size is limited, and its step is not disturbed by that.

use std::fs;

use tower_ballast_replay::State;

use crate::site::{Site, json, step};

const MIB: usize = 1 << 20;

#[tokio::test]
async fn a_long_log_keeps_both_ends_and_says_how_much_is_left_out() {
    let site = Site::new().await;
    let flood = "echo first; yes 123456789 | head -c 300000000; echo last; echo short >&2";
    let run = site.run(&step("a", flood, "")).await;
    assert_eq!(run.state(), State::Complete);

    let log = fs::read_to_string(run.folder().join("steps/a/1/stdout.log")).unwrap();
    let (head, rest) = log.split_at(log.find('[').unwrap());
    let (note, tail) = rest.split_once('\n').unwrap();
    assert!(head.starts_with("first\n123456789\n") && head.ends_with("\n123456789\n"));
    assert!(tail.starts_with("123456789\n") && tail.ends_with("\n123456789\nlast\n"));
    for end in [head, tail] {
        assert!(end.len().abs_diff(100 * MIB) < MIB, "{}", end.len());
    }
    let left_out = 300_000_000 + "first\nlast\n".len() - head.len() - tail.len();
    assert_eq!(
        note,
        format!("[ballast: {left_out} bytes of this log are left out]")
    );
    let logs = site.runner.logs(run.run_id(), "a", None).await.unwrap();
    assert_eq!(json(&logs)["stderr"], "short\n");
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn the_space_is_freed_while_the_step_still_runs() {
    let site = Site::new().await;
    let script = "yes 123456789 | head -c 300000000; \
        until [ $(($(stat -Lc '%b * %B' /proc/$$/fd/1))) -lt $((256 << 20)) ]; do sleep 0.1; done";
    let settings = "timeout = '2m'\nretry.max_attempts = 1";
    let run = site.run(&step("a", script, settings)).await;
    assert_eq!((run.state(), site.starts("a")), (State::Complete, 1));
}
