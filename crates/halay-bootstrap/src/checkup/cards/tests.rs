//! The verdicts on surveys that are made up.

use super::rate::Sample;
use super::*;
use crate::checkup::Level;

/// Hosts a, b, c and so on, each with the cards x and y. `gbits_s` is given the card, the sender
/// and the receiver, and 0 stands for a link that fails.
fn survey(hosts: usize, gbits_s: impl Fn(&str, usize, usize) -> f64) -> Survey {
    let card = |name: &str| Card {
        name: name.into(),
        state: State::Up,
        mtu_bytes: Some(9000),
        mbits_s: Some(10_000),
    };
    let host = |rank: usize| Host {
        rank,
        name: char::from(b'a' + rank as u8).into(),
        cards: vec![card("x"), card("y")],
        unchecked: None,
    };
    let mut survey = Survey { hosts: (0..hosts).map(host).collect(), links: Vec::new() };
    for (one, other) in (0..hosts).flat_map(|one| (one + 1..hosts).map(move |other| (one, other))) {
        for name in ["x", "y"] {
            let rates = [gbits_s(name, one, other), gbits_s(name, other, one)];
            let failure = rates.contains(&0.0).then(|| "no answer".to_owned());
            let sample = |gbits_s| vec![Sample { gbits_s, is_link_limited: true }];
            let samples = if failure.is_some() { Default::default() } else { rates.map(sample) };
            survey.add_link([(one, name), (other, name)], failure);
            survey.links.last_mut().unwrap().samples = samples;
        }
    }
    survey
}

/// With `gbits_s` from and to the card y of host b, and 10 elsewhere.
fn with_odd_card(hosts: usize, [sent, received]: [f64; 2]) -> Survey {
    survey(hosts, |card, from, to| match (card, from, to) {
        ("y", 1, _) => sent,
        ("y", _, 1) => received,
        _ => 10.0,
    })
}

/// The verdicts that are not `ok`.
fn complaints(survey: &Survey) -> Vec<String> {
    let findings = survey.verdicts().into_iter().map(|verdict| verdict.finding);
    let findings = findings.filter(|finding| finding.level > Level::Ok);
    findings.map(|it| format!("{:?} {}: {}", it.level, it.host, it.what)).collect()
}

fn unplug(survey: &mut Survey, end: End, state: State) {
    survey.links.retain(|link| !link.ends.contains(&end));
    survey.hosts[end.0].cards[end.1].state = state;
}

#[test]
fn only_the_card_at_fault_is_named() {
    for hosts in 3..7 {
        let only = |rates, what: &str| {
            assert_eq!(complaints(&with_odd_card(hosts, rates)), [format!("Problem b: y {what}")]);
        };
        let usual = "where 10.0 Gbit/s is usual";
        only([0.0; 2], "is dead: it reaches nobody (no answer), unlike its counterparts");
        only([6.0, 10.0], &format!("is slow: it sends 6.00 Gbit/s, {usual}"));
        only([10.0, 0.094], &format!("is slow: it receives 94.0 Mbit/s, {usual}"));
        let both = format!("it sends 6.00 Gbit/s, {usual}; y is slow: it receives 6.00 Gbit/s");
        only([6.0; 2], &format!("is slow: {both}, {usual}"));
        assert!(complaints(&with_odd_card(hosts, [8.0; 2])).is_empty());
    }
}

#[test]
fn a_network_that_is_slower_or_unconnected_everywhere_is_no_fault() {
    for (rate, what) in
        [(1.0, "x and y work"), (0.0, "x works; y reaches nobody, like its counterparts")]
    {
        let survey = survey(3, |card, _, _| if card == "y" { rate } else { 10.0 });
        assert!(complaints(&survey).is_empty());
        assert_eq!(survey.verdicts()[2].finding.what, what);
    }
}

#[test]
fn two_hosts_say_that_they_cannot_tell() {
    for (rates, level) in [([0.0; 2], "Warning"), ([6.0, 10.0], "Problem"), ([6.0; 2], "Problem")] {
        let found = complaints(&with_odd_card(2, rates));
        let is_honest = |text: &String| text.starts_with(level) && text.contains("cannot tell");
        assert!(found.len() == 2 && found.iter().all(is_honest), "{found:?}");
    }
}

#[test]
fn a_card_that_reports_its_own_fault_is_named_even_between_two_hosts() {
    let mut slow = with_odd_card(2, [1.0; 2]);
    slow.hosts[1].cards[1].mbits_s = Some(1000);
    let expected = "Problem b: y is slow: it reports 1.00 Gbit/s, where 10.0 Gbit/s is usual";
    assert_eq!(complaints(&slow), [expected]);

    let mut down = with_odd_card(2, [10.0; 2]);
    unplug(&mut down, (1, 1), State::Down);
    down.hosts[1].cards[0].mtu_bytes = Some(1500);
    let expected = "Problem b: y is dead: it is down, unlike its counterparts; \
                    x has MTU 1500, where 9000 is usual";
    assert_eq!(complaints(&down), [expected]);
}

#[test]
fn a_card_with_no_address_is_dead_only_if_most_hosts_use_theirs() {
    let mut survey = with_odd_card(4, [10.0; 2]);
    unplug(&mut survey, (1, 1), State::NoAddress);
    assert_eq!(
        complaints(&survey),
        ["Problem b: y is dead: it has no address, unlike its counterparts"]
    );
    survey.hosts[1].cards.pop();
    assert_eq!(complaints(&survey), ["Warning b: y is missing: 3 other hosts have such a card"]);
    unplug(&mut survey, (2, 1), State::NoAddress);
    assert!(complaints(&survey).is_empty());
}

#[test]
fn one_bad_link_is_blamed_on_neither_card() {
    for (rate, kind) in [(1.0, Kind::SlowLink), (0.0, Kind::DeadLink)] {
        let survey =
            survey(4, |card, from, to| if (card, from, to) == ("x", 2, 1) { rate } else { 10.0 });
        let faults = survey.verdicts().into_iter().map(|verdict| verdict.cards[0].faults.clone());
        assert_eq!(Vec::from_iter(faults), [vec![], vec![kind], vec![kind], vec![]]);
    }
}

#[test]
fn a_rate_that_busy_cores_set_blames_no_card() {
    let mut survey = with_odd_card(4, [1.0, 10.0]);
    assert_eq!(survey.doubtful_directions().len(), 3 + 1);
    let samples = survey.links.iter_mut().flat_map(|link| link.samples.iter_mut().flatten());
    samples.for_each(|sample| sample.is_link_limited = false);
    assert!(complaints(&survey).is_empty());
    assert_eq!(survey.verdicts()[1].cards[1].faults, [Kind::Unmeasured]);
}

#[test]
fn a_low_rate_blames_a_card_only_while_its_counterparts_stay_fast() {
    for hosts in 2..5 {
        for (others_gbits_s, is_blamed) in [(10.0, true), (6.5, false)] {
            let mut survey = with_odd_card(hosts, [6.0; 2]);
            for _ in 0..3 {
                let measure = |direction| {
                    let is_odd = survey.ends(direction).contains(&(1, 1));
                    let gbits_s = if is_odd { 6.0 } else { others_gbits_s };
                    (direction, Sample { gbits_s, is_link_limited: true })
                };
                let round = survey.doubtful_directions().into_iter().map(measure).collect();
                survey.add_samples(&round);
            }
            assert_eq!(!complaints(&survey).is_empty(), is_blamed, "{hosts} hosts");
        }
    }
}

#[test]
fn ports_that_are_not_timed_are_not_compared_with_cards_that_are() {
    let mut survey = with_odd_card(2, [10.0; 2]);
    survey.links[1].samples = Default::default();
    assert_eq!(survey.verdicts()[0].finding.what, "x and y work");
}

#[test]
fn rates_have_three_digits_in_a_fitting_unit() {
    let texts = [400.0, 0.99996, 0.0941, 0.000_25].map(readable_rate);
    assert_eq!(texts, ["400 Gbit/s", "1.00 Gbit/s", "94.1 Mbit/s", "250 kbit/s"]);
}
