//! Path patterns: `*` stays within a segment, and `**` crosses them.

/// Text that no pattern or method can hold, so that only a wildcard takes it.
pub(super) const UNNAMED: &str = "\0";
/// Examples multiply with each `**`.
const MAX_EXAMPLES: usize = 4096;
const MAX_DOUBLE_STARS: usize = 8;
const MAX_SLASHES: usize = 64;

pub(super) fn fits(glob: &str, path: &str) -> bool {
    fits_by(glob.as_bytes(), path.as_bytes(), u8::eq)
}

pub(super) fn fits_in_any_case(glob: &str, path: &str) -> bool {
    fits_by(glob.as_bytes(), path.as_bytes(), u8::eq_ignore_ascii_case)
}

/// Only the latest `*` and the latest `**` are ever lengthened, so a hostile path cannot make the
/// search exponential.
fn fits_by(glob: &[u8], path: &[u8], same: impl Fn(&u8, &u8) -> bool) -> bool {
    let (mut g, mut p) = (0, 0);
    // Where to resume in the glob and in the path; for `**`, also whether it takes whole segments.
    let mut star: Option<(usize, usize)> = None;
    let mut double_star: Option<(usize, usize, bool)> = None;
    while g < glob.len() || p < path.len() {
        if glob[g..].starts_with(b"**") {
            // `/**/` also stands for no segment at all.
            let segments = glob[..g].ends_with(b"/") && glob.get(g + 2) == Some(&b'/');
            g += if segments { 3 } else { 2 };
            (star, double_star) = (None, Some((g, p, segments)));
        } else if glob.get(g) == Some(&b'*') {
            g += 1;
            star = Some((g, p));
        } else if p < path.len() && g < glob.len() && same(&glob[g], &path[p]) {
            (g, p) = (g + 1, p + 1);
        } else if let Some((resume, from)) = star
            && path.get(from).is_some_and(|byte| *byte != b'/')
        {
            (g, p) = (resume, from + 1);
            star = Some((g, p));
        } else if let Some((resume, from, segments)) = double_star
            && let Some(skipped) = path[from..]
                .iter()
                .position(|byte| !segments || *byte == b'/')
        {
            (g, p) = (resume, from + skipped + 1);
            (star, double_star) = (None, Some((g, p, segments)));
        } else {
            return false;
        }
    }
    true
}

/// Whether `holds` for a set of paths that stands for all that fit `glob`, as far as patterns with
/// up to `slashes` slashes can tell. False if that takes too many.
pub(super) fn every_example(
    glob: &str,
    slashes: usize,
    mut holds: impl FnMut(&str) -> bool,
) -> bool {
    if slashes > MAX_SLASHES || glob.matches("**").count() > MAX_DOUBLE_STARS {
        return false;
    }
    // Every path starts with a slash.
    let rooted = if glob.starts_with('/') {
        glob.to_owned()
    } else {
        format!("/{glob}")
    };
    let mut unfinished = vec![(String::new(), rooted.as_str())];
    for _ in 0..MAX_EXAMPLES {
        let Some((done, rest)) = unfinished.pop() else {
            return true;
        };
        let (plain, rest) = rest
            .split_once("**")
            .map_or((rest, None), |(a, b)| (a, Some(b)));
        let done = done + &plain.replace('*', UNNAMED);
        match rest {
            None if holds(&done) => {}
            None => return false,
            Some(rest) => {
                if let Some(rest) = rest.strip_prefix('/').filter(|_| plain.ends_with('/')) {
                    unfinished.push((done.clone(), rest));
                }
                let depths = (1..=slashes + 2).map(|depth| vec![UNNAMED; depth].join("/"));
                unfinished.extend(depths.map(|segments| (format!("{done}{segments}"), rest)));
            }
        }
    }
    false
}
