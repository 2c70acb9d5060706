//! The story as one page, with no script and nothing fetched.

use std::fmt::{self, Display};

use super::{Story, dag, escape::Text};

impl Story {
    /// One self-contained HTML page, with the timeline and a drawing of the steps.
    pub fn to_html(&self) -> String {
        Page(self).to_string()
    }
}

struct Page<'a>(&'a Story);

impl Display for Page<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (story, report) = (self.0, &self.0.report);
        let (title, state) = (Text(report.title()), report.state());
        write!(
            f,
            "<!doctype html>\n<html lang=\"en\"><head><meta charset=\"utf-8\">\
             <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\
             <meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">\
             <title>{title}</title><style>{}</style></head>\n<body><main>\
             <h1>{} <span class=\"state {state}\">{state}</span></h1><p class=\"quiet\">{title}</p>\n<dl>",
            include_str!("page.css"),
            Text(&report.job),
        )?;
        let replays = (!story.replays.is_empty()).then(|| ("replays", story.replays.join("\n")));
        for (label, value) in report
            .facts()
            .into_iter()
            .chain([("rollback path", story.rollback_path.clone())])
            .chain(replays)
        {
            writeln!(f, "<dt>{label}</dt><dd>{}</dd>", Text(value))?;
        }
        f.write_str("</dl><h2>Steps</h2><div class=\"wide\" tabindex=\"0\">")?;
        dag::draw(f, story)?;
        f.write_str("</div>")?;
        self.differences(f)?;
        self.inputs(f)?;
        self.timeline(f)?;
        f.write_str("</main></body></html>\n")
    }
}

impl Page<'_> {
    fn differences(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let differences = &self.0.report.differences;
        if !differences.is_empty() {
            f.write_str("<h2>Differences</h2>")?;
        }
        for difference in differences {
            write!(
                f,
                "<h3>{}/{}</h3><pre>",
                Text(&difference.step),
                Text(&difference.file)
            )?;
            for line in difference.diff.split('\n') {
                let class = match line.as_bytes().first() {
                    Some(b'+') => "added",
                    Some(b'-') => "removed",
                    _ => "same",
                };
                writeln!(f, "<span class=\"{class}\">{}</span>", Text(line))?;
            }
            f.write_str("</pre>")?;
        }
        Ok(())
    }

    fn inputs(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.inputs.is_empty() {
            return Ok(());
        }
        f.write_str("<h2>Inputs</h2><table><tr><th>Name</th><th>Source</th><th>SHA-256</th><th>Affected</th></tr>")?;
        for input in &self.0.inputs {
            let (name, source, digest) = (
                Text(&input.name),
                Text(input.description()),
                Text(&input.sha256),
            );
            let affected = if input.affected { "yes" } else { "no" };
            writeln!(
                f,
                "<tr><td>{name}</td><td>{source}</td><td><code>{digest}</code></td><td>{affected}</td></tr>"
            )?;
        }
        f.write_str("</table>")
    }

    fn timeline(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<h2>Timeline</h2><table><tr><th>Time (UTC)</th><th>Event</th></tr>")?;
        for moment in &self.0.timeline {
            let (class, time) = (
                if moment.trouble { "trouble" } else { "fine" },
                moment.at.strftime("%F %T%.3f"),
            );
            write!(
                f,
                "<tr class=\"{class}\"><td><time>{time}</time></td><td>{}",
                Text(&moment.what)
            )?;
            if !moment.log.is_empty() {
                write!(f, "<pre>{}</pre>", Text(&moment.log))?;
            }
            f.write_str("</td></tr>\n")?;
        }
        f.write_str("</table>")
    }
}
