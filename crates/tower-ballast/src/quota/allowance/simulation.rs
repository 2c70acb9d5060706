//! Fleets that lease shares from one store, while processes join and die and the store fails.

use super::super::share::Lease;
use super::*;

/// Ticks in a second.
const HZ: usize = 50;

struct Process {
    allowance: Allowance,
    /// Calls that come in a second. `None` keeps four waiting.
    rate: Option<f64>,
    queued: f64,
    next_cost: f64,
    /// The ticks at which its calls end.
    calls: Vec<usize>,
    renews_at: Instant,
    lease: Option<(Lease, Instant)>,
    is_alive: bool,
    is_cut_off: bool,
    spent: f64,
}

struct Fleet {
    stated: Stated,
    processes: Vec<Process>,
    now: Instant,
    seed: u64,
    /// For each tick: what was spent of the one stated limit, or the calls in flight.
    spent: Vec<f64>,
    renewals: usize,
}

impl Fleet {
    fn new(stated: Stated) -> Self {
        Self {
            stated: Stated {
                is_shared: true,
                burst: 1,
                ..stated
            },
            processes: Vec::new(),
            now: Instant::now(),
            seed: 0x9e37_79b9_7f4a_7c15,
            spent: Vec::new(),
            renewals: 0,
        }
    }

    fn join(&mut self, count: usize, rate: Option<f64>) {
        self.processes.extend((0..count).map(|_| Process {
            allowance: Allowance::new(self.stated, self.now),
            rate,
            queued: 0.0,
            next_cost: 100.0,
            calls: Vec::new(),
            renews_at: self.now,
            lease: None,
            is_alive: true,
            is_cut_off: false,
            spent: 0.0,
        }));
    }

    fn random(&mut self) -> f64 {
        self.seed ^= self.seed << 13;
        self.seed ^= self.seed >> 7;
        self.seed ^= self.seed << 17;
        (self.seed >> 11) as f64 / (1u64 << 53) as f64
    }

    /// Runs on, and gives the part of the limit that was used meanwhile.
    fn run(&mut self, seconds: usize) -> f64 {
        for _ in 0..seconds * HZ {
            self.now += Duration::from_secs(1) / HZ as u32;
            let mut spent = 0.0;
            for n in 0..self.processes.len() {
                if self.processes[n].is_alive {
                    spent += self.call(n);
                    self.renew(n);
                }
            }
            self.spent.push(spent);
        }
        self.used(&self.spent[self.spent.len() - seconds * HZ..])
    }

    fn call(&mut self, n: usize) -> f64 {
        let (tick, draws) = (self.spent.len(), [self.random(), self.random()]);
        let process = &mut self.processes[n];
        for _ in process.calls.extract_if(.., |end| *end <= tick) {
            process.allowance.release_slot();
        }
        process.queued = match process.rate {
            Some(rate) => process.queued + f64::from(draws[0] < rate / HZ as f64),
            None => 4.0,
        };
        let mut spent = 0.0;
        while process.queued > 0.0 && process.allowance.take(process.next_cost, self.now).is_ok() {
            process.queued -= 1.0;
            process.calls.push(tick + 5 + (draws[1] * 10.0) as usize);
            spent += self.stated.tokens.map_or(1.0, |_| process.next_cost);
            let is_large = (draws[1] * 100.0 + process.queued * 0.37).fract() < 0.2;
            process.next_cost = if is_large { 2000.0 } else { 100.0 };
        }
        process.spent += spent;
        match self.stated.concurrency {
            Some(_) => process.calls.len() as f64 / HZ as f64,
            None => spent,
        }
    }

    fn renew(&mut self, n: usize) {
        let now = self.now;
        if now < self.processes[n].renews_at {
            return;
        }
        let jitter = 0.9 + 0.2 * self.random();
        let process = &mut self.processes[n];
        let claim = process.allowance.claim(process.queued as usize, now);
        process.renews_at = now + RENEWAL.mul_f64(jitter);
        if process.is_cut_off {
            return;
        }
        process.lease = None;
        let leases = self.processes.iter().filter_map(|other| other.lease);
        let live = leases.filter(|(_, until)| *until > now).map(|it| it.0);
        let grant = claim.decide(&Vec::from_iter(live));
        let process = &mut self.processes[n];
        process.allowance.accept(&grant, now, now);
        process.lease = Some((grant.lease(), now + grant.lasts()));
        process.renews_at = now + grant.renew_in.mul_f64(jitter);
        self.renewals += 1;
    }

    fn used(&self, ticks: &[f64]) -> f64 {
        let size = self.stated.sizes().into_iter().flatten().next().unwrap();
        ticks.iter().sum::<f64>() / (size * ticks.len() as f64 / HZ as f64)
    }

    /// The most that was used over any ten seconds.
    fn peak(&self) -> f64 {
        let windows = self.spent.windows(10 * HZ).step_by(5);
        windows.map(|ticks| self.used(ticks)).fold(0.0, f64::max)
    }

    fn set_store_down(&mut self, is_down: bool) {
        for process in &mut self.processes {
            process.is_cut_off = is_down;
        }
    }
}

fn limits() -> [Stated; 3] {
    let none = Stated::default();
    let tokens = TokenQuota::new(960_000, Duration::from_secs(60));
    [
        Stated {
            rate: Some(60.0),
            ..none
        },
        Stated {
            tokens: Some(tokens),
            ..none
        },
        Stated {
            concurrency: Some(12),
            ..none
        },
    ]
}

#[test]
fn busy_processes_use_the_limit_and_light_ones_are_served() {
    for stated in limits() {
        for (busy, light) in [(1, 0), (4, 0), (16, 0), (1, 15), (3, 3)] {
            let mut fleet = Fleet::new(stated);
            fleet.join(busy, None);
            fleet.join(light, Some(1.0));
            let (used, peak) = (fleet.run(60), fleet.peak());
            let least = fleet
                .processes
                .iter()
                .map(|it| it.spent)
                .fold(f64::MAX, f64::min);
            let queued = fleet
                .processes
                .iter()
                .map(|it| it.queued)
                .fold(0.0, f64::max);
            let seen = format!("{stated:?}, {busy} busy and {light} light");
            assert!(peak <= 1.1, "{seen}: peak {peak:.3}");
            assert!(least > 30.0 && queued <= 6.0, "{seen}: {least}, {queued}");
            // A slot is held whole, even by a process that seldom fills it.
            let holds_idle_slots = stated.concurrency.is_some() && busy + light > 4;
            assert!(used >= 0.9 || holds_idle_slots, "{seen}: used {used:.3}");
        }
    }
}

#[test]
fn the_limit_holds_while_processes_join_and_die_and_the_store_fails() {
    for stated in limits() {
        let mut fleet = Fleet::new(stated);
        for _ in 0..4 {
            fleet.join(4, None);
            fleet.run(4);
        }
        fleet.run(10);
        fleet.set_store_down(true);
        let during_outage = fleet.run(30);
        assert!(during_outage >= 0.8, "{during_outage}");
        fleet.set_store_down(false);
        fleet.run(15);
        for process in &mut fleet.processes[2..] {
            process.is_alive = false;
        }
        fleet.run(5);
        let after_deaths = fleet.run(2);
        assert!(after_deaths >= 0.9, "{after_deaths}");
        assert!(fleet.peak() <= 1.1, "{}", fleet.peak());
    }
}

#[test]
fn a_fleet_does_not_pass_its_limit_when_the_store_comes_back() {
    let mut fleet = Fleet::new(limits()[REQUESTS]);
    fleet.join(8, None);
    fleet.run(10);
    fleet.set_store_down(true);
    fleet.run(20);
    fleet.set_store_down(false);
    let used = fleet.run(10);
    assert!((0.95..=1.015).contains(&used), "{used}");
}

#[test]
fn a_process_that_is_cut_off_alone_adds_at_most_its_last_share() {
    let mut fleet = Fleet::new(limits()[REQUESTS]);
    fleet.join(4, None);
    fleet.run(10);
    fleet.processes[0].is_cut_off = true;
    let share = fleet.processes[0].allowance.part(REQUESTS, fleet.now);
    let used = fleet.run(30);
    assert!(used > 1.1 && used <= 1.01 + share, "{used} {share}");
    fleet.processes[0].is_cut_off = false;
    fleet.run(5);
    let used = fleet.run(10);
    assert!((0.9..=1.02).contains(&used), "{used}");
}

#[test]
fn a_thousand_processes_keep_the_limit_with_a_hundred_renewals_a_second() {
    let mut fleet = Fleet::new(Stated {
        rate: Some(2000.0),
        ..Stated::default()
    });
    for _ in 0..10 {
        fleet.join(20, None);
        fleet.join(80, Some(0.5));
        fleet.run(2);
    }
    fleet.run(30);
    fleet.renewals = 0;
    let (used, renewals) = (fleet.run(30), fleet.renewals / 30);
    let peak = fleet.peak();
    println!("used {used:.3}, peak {peak:.3}, {renewals} renewals a second");
    assert!(used >= 0.85 && peak <= 1.1 && renewals <= 120);
}
