//! The timeline as an SVG picture: successes above, load below.

use std::fmt::{self, Display, Formatter};

use super::report::{Report, percent};
use super::tally::Second;

const WIDTH: f64 = 860.0;
const HEIGHT: f64 = 520.0;
const LEFT: f64 = 64.0;
const RIGHT: f64 = WIDTH - 28.0;
const PANEL_HEIGHT: f64 = 150.0;
const MAX_POINTS: usize = 120;
/// Colour and width for each strategy, in order. They stay distinct to the colour-blind.
const PENS: [(&str, f64); 3] = [("#8c959f", 1.5), ("#d55e00", 2.0), ("#0072b2", 2.5)];

impl Report {
    pub(crate) fn svg(&self) -> String {
        Chart(self).to_string()
    }
}

struct Chart<'a>(&'a Report);

struct Panel {
    title: &'static str,
    unit: &'static str,
    top: f64,
    max: f64,
    step: f64,
    value: fn(&[Second]) -> Option<f64>,
}

impl Panel {
    fn y(&self, value: f64) -> f64 {
        self.top + PANEL_HEIGHT * (1.0 - value / self.max)
    }
}

impl Display for Chart<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let report = self.0;
        let title = escape(&report.title());
        writeln!(
            f,
            r##"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{HEIGHT}" viewBox="0 0 {WIDTH} {HEIGHT}" role="img" font-family="Helvetica, Arial, sans-serif" font-size="12" fill="#57606a">
<title>{title}</title>
<rect width="{WIDTH}" height="{HEIGHT}" fill="#fff"/>
<text x="{LEFT}" y="28" font-size="16" font-weight="bold" fill="#1f2328">{title}</text>
<text x="{LEFT}" y="47">{}</text>"##,
            escape(&report.conditions())
        )?;
        self.legend(f)?;

        let success = Panel {
            title: "Calls that succeed",
            unit: "%",
            top: 118.0,
            max: 100.0,
            step: 25.0,
            value: success,
        };
        self.panel(f, &success)?;

        let spans = report
            .results
            .iter()
            .flat_map(|outcome| outcome.timeline.chunks(self.span()));
        let capacity = report.scenario.capacity();
        let peak = spans.filter_map(load).chain(capacity).fold(1.0, f64::max);
        let step = round_step(peak / 5.0);
        let max = (peak / step).ceil() * step;
        let load = Panel {
            title: "Requests a second that reach the backend",
            unit: "",
            top: 332.0,
            max,
            step,
            value: load,
        };
        self.panel(f, &load)?;
        if let Some(y) = capacity.map(|capacity| load.y(capacity)) {
            writeln!(
                f,
                r##"<path d="M{LEFT} {y:.1}H{RIGHT}" stroke="#1f2328" stroke-dasharray="4 4"/>"##
            )?;
            writeln!(
                f,
                r#"<text x="{RIGHT}" y="{:.1}" text-anchor="end">capacity</text>"#,
                y - 5.0
            )?;
        }
        writeln!(f, "</svg>")
    }
}

impl Chart<'_> {
    /// The seconds that one point stands for.
    fn span(&self) -> usize {
        self.0.seconds.div_ceil(MAX_POINTS)
    }

    fn x(&self, seconds: f64) -> f64 {
        LEFT + (RIGHT - LEFT) * seconds / self.0.seconds as f64
    }

    fn legend(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let mut x = LEFT;
        for (outcome, (colour, width)) in self.0.results.iter().zip(PENS) {
            writeln!(
                f,
                r#"<path d="M{x} 72h22" stroke="{colour}" stroke-width="{width}"/>"#
            )?;
            let label = format!(
                "{}: {} succeed",
                outcome.strategy,
                percent(outcome.all.success_rate)
            );
            writeln!(
                f,
                r##"<text x="{}" y="76" fill="#1f2328">{label}</text>"##,
                x + 28.0
            )?;
            x += 232.0;
        }
        writeln!(
            f,
            r##"<rect x="{x}" y="65" width="22" height="14" fill="#fdf0d5"/>"##
        )?;
        writeln!(
            f,
            r##"<text x="{}" y="76" fill="#1f2328">fault</text>"##,
            x + 28.0
        )
    }

    fn panel(&self, f: &mut Formatter<'_>, panel: &Panel) -> fmt::Result {
        let Panel {
            title, unit, top, ..
        } = panel;
        writeln!(
            f,
            r##"<text x="{LEFT}" y="{}" font-weight="bold" fill="#1f2328">{title}</text>"##,
            top - 10.0
        )?;
        for fault in &self.0.scenario.faults {
            let x = self.x(fault.from.as_secs_f64());
            let width = self.x(fault.until.as_secs_f64()) - x;
            writeln!(
                f,
                r##"<rect x="{x:.1}" y="{top}" width="{width:.1}" height="{PANEL_HEIGHT}" fill="#fdf0d5"/>"##
            )?;
        }
        for value in
            (0..=(panel.max / panel.step).round() as u32).map(|n| f64::from(n) * panel.step)
        {
            let y = panel.y(value);
            writeln!(
                f,
                r##"<path d="M{LEFT} {y:.1}H{RIGHT}" stroke="#e4e7eb"/>"##
            )?;
            writeln!(
                f,
                r#"<text x="{}" y="{:.1}" text-anchor="end">{value}{unit}</text>"#,
                LEFT - 8.0,
                y + 4.0
            )?;
        }
        let steps = [1, 5, 10, 30, 60, 120, 300, 600, 1_800, 3_600];
        let step = steps
            .into_iter()
            .find(|step| self.0.seconds / step <= 10)
            .unwrap_or(10_800);
        for second in (0..=self.0.seconds).step_by(step) {
            let label = if step < 60 {
                format!("{second} s")
            } else {
                format!("{} min", second / 60)
            };
            let (x, y) = (self.x(second as f64), panel.y(0.0) + 18.0);
            writeln!(
                f,
                r#"<text x="{x:.1}" y="{y:.1}" text-anchor="middle">{label}</text>"#
            )?;
        }
        for (outcome, (colour, width)) in self.0.results.iter().zip(PENS) {
            write!(
                f,
                r#"<polyline fill="none" stroke="{colour}" stroke-width="{width}" stroke-linejoin="round" points=""#
            )?;
            for (index, seconds) in outcome.timeline.chunks(self.span()).enumerate() {
                if let Some(value) = (panel.value)(seconds) {
                    let middle = (index * self.span()) as f64 + seconds.len() as f64 / 2.0;
                    write!(f, "{:.1},{:.1} ", self.x(middle), panel.y(value))?;
                }
            }
            writeln!(f, r#""/>"#)?;
        }
        Ok(())
    }
}

fn sum(seconds: &[Second], count: fn(&Second) -> u32) -> f64 {
    seconds.iter().map(count).map(f64::from).sum()
}

fn success(seconds: &[Second]) -> Option<f64> {
    let calls = sum(seconds, |second| second.calls);
    (calls > 0.0).then(|| 100.0 * sum(seconds, |second| second.succeeded) / calls)
}

fn load(seconds: &[Second]) -> Option<f64> {
    Some(sum(seconds, |second| second.requests) / seconds.len() as f64)
}

/// The first of 1, 2, 5, 10, 20... that is at least `least`.
fn round_step(least: f64) -> f64 {
    let decade = 10f64.powf(least.max(1.0).log10().floor());
    [1.0, 2.0, 5.0]
        .map(|n| n * decade)
        .into_iter()
        .find(|step| *step >= least)
        .unwrap_or(10.0 * decade)
}

/// XML has no way to write a control character.
fn escape(text: &str) -> String {
    text.replace(char::is_control, " ")
        .replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;")
}
