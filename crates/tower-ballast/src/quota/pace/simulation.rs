//! Processes that know nothing of one another, against one account's quota.

use std::collections::VecDeque;

use super::*;

const TICK: Duration = Duration::from_millis(5);

#[derive(Clone, Copy, Debug)]
struct World {
    processes: usize,
    /// The callers of the first process. Each of the others has four.
    first_callers: usize,
    latency: f64,
    provider: Provider,
}

#[derive(Clone, Copy, Debug)]
enum Provider {
    /// 8,000 tokens a second, in a bucket of this many seconds that starts empty.
    Bucket(f64),
    /// 30 requests a second, in windows of this many seconds.
    Window(f64),
}

#[derive(Clone, Copy)]
struct Call {
    tokens: u64,
    throttles: u32,
}

#[derive(Default)]
struct Process {
    pacer: Pacer,
    queue: VecDeque<Call>,
    /// When each reply comes, and if it is a throttle, how long it asks to wait.
    replies: Vec<(f64, Call, Mark, Reading, Option<f64>)>,
    sleeping: Vec<(f64, Call)>,
    served: u32,
}

#[derive(Debug)]
struct Outcome {
    used: f64,
    throttled: f64,
    most_throttles: u32,
    least_served: u32,
}

fn run(world: World, seed: u64) -> Outcome {
    let mut state = seed.wrapping_mul(0x9e37_79b9_7f4a_7c15) | 1;
    let mut random = move || {
        state ^= state << 13;
        state ^= state >> 7;
        state ^= state << 17;
        (state >> 11) as f64 / (1u64 << 53) as f64
    };
    let new_call = |draw: f64| Call {
        tokens: if draw < 0.2 { 2000 } else { 100 },
        throttles: 0,
    };
    let mut fleet = Vec::from_iter((0..world.processes).map(|_| Process::default()));
    for (n, process) in fleet.iter_mut().enumerate() {
        for _ in 0..if n == 0 { world.first_callers } else { 4 } {
            process.sleeping.push((random(), new_call(random())));
        }
    }
    let (start, seconds) = (Instant::now(), 60.0);
    let (mut level, mut window, mut used, mut throttles, mut most_throttles) =
        (0.0, -1.0, 0.0, 0, 0);
    for tick in 0..(seconds / TICK.as_secs_f64()) as u32 {
        let (now, time) = (start + TICK * tick, (TICK * tick).as_secs_f64());
        match world.provider {
            Provider::Bucket(size) => {
                level = f64::min(level + 8e3 * TICK.as_secs_f64(), 8e3 * size)
            }
            Provider::Window(length) if (time / length).floor() > window => {
                (level, window) = (30.0 * length, window + 1.0);
            }
            Provider::Window(_) => {}
        }
        for process in &mut fleet {
            for (_, mut call, mark, reading, wait) in
                process.replies.extract_if(.., |it| it.0 <= time)
            {
                process.pacer.note(mark, reading, wait.is_some(), now);
                call.throttles += u32::from(wait.is_some());
                most_throttles = most_throttles.max(call.throttles);
                process.served += u32::from(wait.is_none());
                process.sleeping.push(match wait {
                    Some(wait) => (time + wait + random() * 0.5, call),
                    None => (time, new_call(random())),
                });
            }
            let awake = process.sleeping.extract_if(.., |it| it.0 <= time);
            process.queue.extend(awake.map(|it| it.1));
            while let Some(&call) = process.queue.front()
                && process.pacer.wait(Cost::tokens(call.tokens), now).is_zero()
            {
                process.queue.pop_front();
                let mark = process.pacer.take(Cost::tokens(call.tokens), now);
                let cost = match world.provider {
                    Provider::Bucket(_) => call.tokens as f64,
                    Provider::Window(_) => 1.0,
                };
                let is_served = cost <= level;
                if is_served {
                    (level, used) = (level - cost, used + cost);
                }
                let (unit, limit, per_second, reset, wait) = match world.provider {
                    Provider::Bucket(size) => {
                        let reset = size - level / 8e3;
                        (Unit::Tokens, 48e4, Some(8e3), reset, (cost - level) / 8e3)
                    }
                    Provider::Window(length) => {
                        let reset = (window + 1.0) * length - time;
                        (Unit::Requests, 30.0 * length, None, reset, reset)
                    }
                };
                let reading = Reading {
                    unit,
                    remaining: level,
                    limit: Some(limit),
                    reset: Duration::from_secs_f64(reset.max(0.0)),
                    per_second,
                };
                throttles += u32::from(!is_served);
                let latency = if is_served { world.latency } else { 0.01 };
                let due = time + latency * (0.5 + random());
                let wait = (!is_served).then_some(wait);
                process.replies.push((due, call, mark, reading, wait));
            }
        }
    }
    let served = || fleet.iter().map(|process| process.served);
    let per_second = match world.provider {
        Provider::Bucket(_) => 8e3,
        Provider::Window(_) => 30.0,
    };
    Outcome {
        used: used / (per_second * seconds),
        throttled: f64::from(throttles) / f64::from(served().sum::<u32>()),
        most_throttles,
        least_served: served().min().unwrap(),
    }
}

#[test]
fn fleets_of_up_to_sixteen_use_the_quota_and_are_seldom_throttled() {
    use Provider::{Bucket, Window};
    for provider in [Bucket(5.0), Bucket(60.0), Window(10.0), Window(20.0)] {
        for (processes, first_callers, latency) in [
            (1, 4, 0.05),
            (1, 64, 2.0),
            (4, 4, 0.05),
            (4, 64, 1.0),
            (16, 4, 0.05),
            (16, 32, 0.05),
            (16, 4, 1.0),
        ] {
            let world = World {
                processes,
                first_callers,
                latency,
                provider,
            };
            let outcome = run(world, 1);
            let is_good = outcome.used >= 0.9
                && outcome.throttled <= 0.1
                && outcome.most_throttles < 5
                && outcome.least_served >= 10;
            assert!(is_good, "{world:?}: {outcome:.3?}");
        }
    }
}
