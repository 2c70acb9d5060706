//! Inputs and steps as an SVG drawing, each one column to the right of all that it needs.

use std::{collections::HashMap, fmt};

use super::{Story, escape::Text};

const WIDTH: usize = 160;
const HEIGHT: usize = 46;
const COLUMN: usize = WIDTH + 44;
const ROW: usize = HEIGHT + 22;
const LABEL_CHARS: usize = 17;

struct Node<'a> {
    name: &'a str,
    status: &'a str,
    note: String,
    needs: Vec<&'a String>,
}

pub(super) fn draw(f: &mut fmt::Formatter<'_>, story: &Story) -> fmt::Result {
    let inputs = story.inputs.iter().map(|input| Node {
        name: &input.name,
        status: "input",
        note: "input".into(),
        needs: Vec::new(),
    });
    let steps = story.steps.iter().map(|step| Node {
        name: &step.name,
        status: step.status,
        note: if step.attempts > 1 {
            format!("{}, {} attempts", step.status, step.attempts)
        } else {
            step.status.into()
        },
        needs: step.inputs.iter().chain(&step.after).collect(),
    });
    let nodes: Vec<_> = inputs.chain(steps).collect();

    let (mut places, mut heights) = (HashMap::<&str, (usize, usize)>::new(), Vec::new());
    for node in &nodes {
        let column = node
            .needs
            .iter()
            .map(|need| places[need.as_str()].0 / COLUMN + 1)
            .max()
            .unwrap_or(0);
        heights.resize(heights.len().max(column + 1), 0);
        places.insert(node.name, (column * COLUMN + 2, heights[column] * ROW + 2));
        heights[column] += 1;
    }
    let (width, height) = (
        heights.len() * COLUMN - 40,
        heights.iter().max().unwrap_or(&1) * ROW,
    );
    write!(
        f,
        "<svg width=\"{width}\" height=\"{height}\" role=\"group\" aria-label=\"Steps and what each depends on\">\
         <marker id=\"tip\" markerWidth=\"6\" markerHeight=\"6\" refX=\"6\" refY=\"3\" orient=\"auto\">\
         <polygon points=\"0,0 6,3 0,6\"/></marker>"
    )?;
    for node in &nodes {
        let (x, y) = places[node.name];
        for need in &node.needs {
            let (from_x, from_y) = places[need.as_str()];
            edge(
                f,
                (from_x + WIDTH, from_y + HEIGHT / 2),
                (x, y + HEIGHT / 2),
            )?;
        }
    }
    for node in &nodes {
        let (x, y) = places[node.name];
        let more = if node.name.chars().count() > LABEL_CHARS {
            "…"
        } else {
            ""
        };
        writeln!(
            f,
            "<g class=\"{}\" transform=\"translate({x} {y})\"><title>{}</title><rect width=\"{WIDTH}\" height=\"{HEIGHT}\" rx=\"6\"/>\
             <text x=\"10\" y=\"19\">{}{more}</text><text class=\"note\" x=\"10\" y=\"36\">{}</text></g>",
            node.status.replace(' ', "-"),
            Text(node.name),
            Text(format_args!("{:.LABEL_CHARS$}", node.name)),
            node.note,
        )?;
    }
    f.write_str("</svg>")
}

/// An edge that skips a column runs between the rows, so that it never seems to touch a node there.
fn edge(
    f: &mut fmt::Formatter<'_>,
    (from_x, from_y): (usize, usize),
    (x, y): (usize, usize),
) -> fmt::Result {
    const GAP: usize = COLUMN - WIDTH;
    let (out, back) = (from_x + GAP / 2, x - GAP / 2);
    write!(f, "<path marker-end=\"url(#tip)\" d=\"M{from_x} {from_y}")?;
    let lane = if x - from_x > GAP {
        from_y + ROW / 2
    } else {
        from_y
    };
    if lane != from_y {
        write!(
            f,
            "C{out} {from_y} {out} {lane} {} {lane}H{}",
            from_x + GAP,
            x - GAP
        )?;
    }
    write!(f, "C{back} {lane} {back} {y} {x} {y}\"/>")
}
