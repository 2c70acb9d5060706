//! A snapshot as one HTML page that needs no other file.

use std::fmt::{self, Display};

use super::text::{HEADS, latency, number};
use super::{History, ServiceStatus, Snapshot};

const STYLE: &str = include_str!("page.css");
const SCRIPT: &str = include_str!("page.js");
const CHART_HEIGHT: f64 = 100.0;

/// The page, and its `Content-Security-Policy`, which lets nothing run but the page's own script.
pub(crate) fn render(snapshot: &Snapshot) -> (String, String) {
    let nonce = format!("{:032x}", rand::random::<u128>());
    let (verdict, main) = (
        snapshot.verdict(),
        fmt::from_fn(|f| write_main(f, snapshot)),
    );
    let page = format!(
        "<!doctype html><html lang=en><meta charset=utf-8>\
         <meta name=viewport content='width=device-width'><title>{verdict} - ballast</title>\
         <link rel=icon href='data:,'><style nonce={nonce}>{STYLE}</style>\
         <noscript><meta http-equiv=refresh content=5></noscript>\
         <p id=stale role=alert hidden></p><main>{main}</main><script nonce={nonce}>{SCRIPT}</script></html>"
    );
    let policy = format!(
        "default-src 'none'; connect-src 'self'; img-src data:; style-src 'nonce-{nonce}'; script-src 'nonce-{nonce}'"
    );
    (page, policy)
}

/// Text for between two tags.
fn text(text: &str) -> String {
    text.replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;")
}

fn write_main(f: &mut fmt::Formatter<'_>, snapshot: &Snapshot) -> fmt::Result {
    let class = if snapshot.troubles.is_empty() {
        "well"
    } else {
        "wrong"
    };
    write!(
        f,
        "<header class={class}><h1>{}</h1><ul>",
        snapshot.verdict()
    )?;
    for trouble in &snapshot.troubles {
        write!(
            f,
            "<li><b>{}</b>: {}.",
            text(&trouble.service),
            text(&trouble.sentence)
        )?;
    }
    f.write_str("</ul></header>")?;
    snapshot
        .services
        .iter()
        .try_for_each(|service| write_service(f, service))
}

fn write_service(f: &mut fmt::Formatter<'_>, service: &ServiceStatus) -> fmt::Result {
    write!(
        f,
        "<section><h2>{}</h2><div class=scroll><table><tr>",
        text(&service.title())
    )?;
    HEADS.iter().try_for_each(|head| write!(f, "<th>{head}"))?;
    f.write_str("<th>5 MINUTES")?;
    for line in service.lines() {
        f.write_str(if line.figures.failed > 0 {
            "<tr class=failing>"
        } else {
            "<tr>"
        })?;
        line.cells
            .iter()
            .try_for_each(|cell| write!(f, "<td>{}", text(cell)))?;
        write!(f, "<td>{}", Chart::of_outcomes(&line.figures.history))?;
    }
    f.write_str("</table></div>")?;
    service
        .notes()
        .iter()
        .try_for_each(|note| write!(f, "<p>{}.</p>", text(note)))?;

    let history = &service.calls.history;
    let calls = Chart::of_outcomes(history);
    let times = Chart::of(
        "time",
        history.mean_ms.iter().map(|mean| mean.unwrap_or(0.0)),
    );
    let waiting = Chart::of("waiting", history.waiting.iter().copied().map(f64::from));
    let per_second = calls.peak() * 1000.0 / history.step_ms as f64;
    f.write_str("<div class=charts>")?;
    for (title, peak, chart) in [
        (
            "Calls, <i>failed</i> in red",
            format!("{}/s", number(per_second)),
            &calls,
        ),
        ("Mean time of a call", latency(times.peak()), &times),
        ("Calls waiting", number(waiting.peak()), &waiting),
    ] {
        write!(
            f,
            "<figure><figcaption><span>{title}</span><span>peak {peak}</span></figcaption>{chart}\
             <footer><span>5 min ago</span><span>now</span></footer></figure>"
        )?;
    }
    f.write_str("</div></section>")
}

/// Bars, in layers from the back to the front. Each layer has a class, and a value for each step.
struct Chart(Vec<(&'static str, Vec<f64>)>);

impl Chart {
    fn of(class: &'static str, values: impl Iterator<Item = f64>) -> Self {
        Self(vec![(class, values.collect())])
    }

    fn of_outcomes(history: &History) -> Self {
        let failed = history.failed.iter().copied().map(f64::from);
        let all = failed.clone().zip(&history.answered);
        let mut chart = Self::of(
            "answered",
            all.map(|(failed, answered)| failed + f64::from(*answered)),
        );
        chart.0.push(("failed", failed.collect()));
        chart
    }

    fn peak(&self) -> f64 {
        self.0[0].1.iter().copied().fold(0.0, f64::max)
    }
}

impl Display for Chart {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (steps, peak) = (self.0[0].1.len(), self.peak());
        write!(
            f,
            "<svg viewBox='0 0 {steps} {CHART_HEIGHT}' preserveAspectRatio=none aria-hidden=true>"
        )?;
        for (class, values) in &self.0 {
            write!(f, "<path class={class} d='")?;
            for (step, value) in values.iter().enumerate().filter(|(_, value)| **value > 0.0) {
                // Even one failure among thousands of calls must show.
                let height = (value / peak * CHART_HEIGHT).max(3.0);
                write!(f, "M{step} {CHART_HEIGHT}v-{height:.0}h.85V{CHART_HEIGHT}z")?;
            }
            f.write_str("'/>")?;
        }
        f.write_str("</svg>")
    }
}
