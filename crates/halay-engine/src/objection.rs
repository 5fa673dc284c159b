//! Saying why a call was refused, and who sent what.

use halay_core::{Error, ErrorKind, RankSet};

use crate::{Claim, Request};

/// The most different requests that a message lists.
const CLAIMS_SHOWN: usize = 8;

/// The error for a refused call. `members` should all have made one of the `claims`.
pub fn explain_refusal(
    claims: &[Claim],
    members: &[usize],
    label: impl Fn(usize) -> String,
) -> Error {
    let flaws = claims.iter().filter_map(|claim| claim.ranks.first().zip(claim.request.not_finite));
    if let Some((rank, flaw)) = flaws.min_by_key(|&(rank, _)| rank) {
        return Error::new(ErrorKind::NotFinite, format!("{} {flaw}", label(rank))).blaming(rank);
    }
    let message = match claims {
        [Claim { ranks, .. }] => {
            let joined: RankSet =
                members.iter().copied().filter(|&rank| !ranks.contains(rank)).collect();
            format!(
                "{joined} called join, and only an allreduce or a barrier can go on without every \
                 rank; make this call before or after the join"
            )
        }
        _ => {
            format!(
                "{}; all ranks must submit the same under one name",
                describe_disagreement(claims)
            )
        }
    };
    Error::new(ErrorKind::Mismatch, message)
}

/// Says who sent what: `ranks disagree on the length: 8 on ranks 0-2; 9 on rank 3`.
pub fn describe_disagreement(claims: &[Claim]) -> String {
    let mut claims: Vec<_> = claims.iter().collect();
    claims.sort_by_key(|claim| claim.ranks.first());
    let requests: Vec<_> = claims.iter().map(|claim| &claim.request).collect();
    let fields = differences(&requests);

    let mut listed: Vec<_> = (claims.iter().take(CLAIMS_SHOWN).enumerate())
        .map(|(index, claim)| {
            let values: Vec<_> = fields.iter().map(|(_, values)| &values[index][..]).collect();
            format!("{} on {}", values.join(", "), claim.ranks)
        })
        .collect();
    if claims.len() > CLAIMS_SHOWN {
        listed.push(format!("and {} more", claims.len() - CLAIMS_SHOWN));
    }
    let names: Vec<_> = fields.iter().map(|(name, _)| &name[..]).collect();
    format!("ranks disagree on the {}: {}", names.join(" and "), listed.join("; "))
}

/// The name of each field that differs, with each request's value.
fn differences(requests: &[&Request]) -> Vec<(String, Vec<String>)> {
    let field = |name: &str, show: &dyn Fn(&Request) -> String| {
        let values: Vec<_> = requests.iter().map(|request| show(request)).collect();
        values.windows(2).any(|pair| pair[0] != pair[1]).then(|| (name.to_owned(), values))
    };
    // Other differences would only follow from these.
    let basic = field("collective", &|request| request.operation.kind.to_string())
        .or_else(|| field("number of element types", &|request| request.parts.to_string()))
        .or_else(|| {
            field("number of tensors", &|request| request.shapes.iter().count().to_string())
        });
    if let Some(basic) = basic {
        return vec![basic];
    }
    let (shape_name, member) = first_unlike_shape(requests);
    let fields = [
        field(&shape_name, &|request| show_shape(request, member)),
        field("memory", &|request| if request.operation.on_gpu { "GPU" } else { "CPU" }.into()),
        field("type", &|request| request.operation.dtype.to_string()),
        field("operation", &|request| request.operation.reduction.op.to_string()),
        field("root", &|request| request.operation.root.to_string()),
        field("prescale factor", &|request| request.operation.reduction.prescale.to_string()),
        field("postscale factor", &|request| request.operation.reduction.postscale.to_string()),
        field("compression", &|request| match request.operation.reduction.compression {
            Some(compression) => format!("{compression:?}").to_lowercase(),
            None => "none".into(),
        }),
    ];
    fields.into_iter().flatten().collect()
}

/// What to call the first shape that differs, and its tensor's place.
fn first_unlike_shape(requests: &[&Request]) -> (String, usize) {
    let Some(first) = requests.first().map(|request| &request.shapes) else {
        return Default::default();
    };
    let unlike = |other: &&Request| first.iter().zip(other.shapes.iter()).position(|(a, b)| a != b);
    let member = requests.iter().filter_map(unlike).min().unwrap_or(0);
    let is_flat = |other: &&Request| other.shapes.iter().nth(member).is_none_or(|s| s.len() == 1);
    let noun = if requests.iter().all(is_flat) { "length" } else { "shape" };
    match first.iter().count() {
        0 | 1 => (noun.to_owned(), member),
        _ => (format!("{noun} of the group's tensor {member}"), member),
    }
}

fn show_shape(request: &Request, member: usize) -> String {
    let shape = request.shapes.iter().nth(member).unwrap_or_default();
    let mut lengths: Vec<_> = shape.iter().map(u64::to_string).collect();
    if let Some(rows) = lengths.first_mut().filter(|_| request.operation.uneven) {
        *rows = "any".into();
    }
    if shape.len() == 1 { lengths.concat() } else { format!("[{}]", lengths.join(", ")) }
}
