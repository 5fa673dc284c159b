//! Which cards are each other's counterparts, and what is usual among them.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::rate::Sample;
use super::{Direction, End, Survey};

/// A rate below this share of the usual one is low.
pub const LOW: f64 = 0.75;

/// The cards that links join, whether or not the links work.
pub struct Networks {
    pub all: Vec<Network>,
    pub cards: BTreeMap<End, Member>,
}

#[derive(Default)]
pub struct Network {
    pub cards: Vec<End>,
    /// Whether any of its links does.
    pub works: bool,
    /// The median over its cards of their best rates. One slow card lowers every rate to it and
    /// from it, which among three hosts is most of them, but it lowers no other card's best.
    pub usual_gbits_s: f64,
    /// The direction at which that rate was measured.
    control: Option<Direction>,
}

/// A card that is in some link.
#[derive(Default)]
pub struct Member {
    pub network: usize,
    pub links: Vec<usize>,
    /// The directions that work, from it and to it.
    pub directions: [Vec<Direction>; 2],
}

impl Member {
    pub fn works(&self) -> bool {
        !self.directions[0].is_empty()
    }

    /// Its best rates of sending and of receiving.
    pub fn best_gbits_s(&self, survey: &Survey) -> [Option<f64>; 2] {
        let best =
            |all: &Vec<_>| all.iter().filter_map(|&one| survey.gbits_s(one)).reduce(f64::max);
        self.directions.each_ref().map(best)
    }
}

impl Networks {
    pub fn of(survey: &Survey) -> Self {
        let mut cards = BTreeMap::<End, Member>::new();
        for (place, link) in survey.links.iter().enumerate() {
            link.ends.iter().for_each(|&end| cards.entry(end).or_default().links.push(place));
        }
        for direction in survey.directions() {
            for (role, end) in survey.ends(direction).into_iter().enumerate() {
                cards.entry(end).or_default().directions[role].push(direction);
            }
        }
        let (mut all, mut network_of) = (Vec::new(), HashMap::new());
        for &first in cards.keys() {
            let (mut network, mut unvisited) = (Network::default(), vec![first]);
            while let Some(end) = unvisited.pop() {
                if let Entry::Vacant(unseen) = network_of.entry(end) {
                    unseen.insert(all.len());
                    network.cards.push(end);
                    network.works |= cards[&end].works();
                    unvisited
                        .extend(cards[&end].links.iter().flat_map(|&at| survey.links[at].ends));
                }
            }
            let best = network.cards.iter().flat_map(|end| cards[end].best_gbits_s(survey));
            network.usual_gbits_s = median(best.flatten()).unwrap_or(0.0);
            all.extend((!network.cards.is_empty()).then_some(network));
        }
        cards.iter_mut().for_each(|(end, member)| member.network = network_of[end]);
        compare_lone_links(survey, &cards, &mut all);
        for network in &mut all {
            let usual = Some(network.usual_gbits_s);
            network.control = survey.directions().find(|&one| survey.gbits_s(one) == usual);
        }
        Networks { all, cards }
    }

    pub fn of_card(&self, end: End) -> &Network {
        &self.all[self.cards[&end].network]
    }

    pub fn is_low(&self, survey: &Survey, direction: Direction) -> bool {
        let usual = self.of_card(survey.ends(direction)[0]).usual_gbits_s;
        survey.gbits_s(direction).is_some_and(|gbits_s| gbits_s < LOW * usual)
    }
}

impl Survey {
    /// Those that are worth measuring again, each with its control.
    pub(super) fn doubtful_directions(&self) -> Vec<Direction> {
        let networks = Networks::of(self);
        let is_doubtful =
            |&one: &Direction| self.gbits_s(one).is_none() || networks.is_low(self, one);
        let with_control = |one| [Some(one), networks.of_card(self.ends(one)[0]).control];
        let wanted = self.directions().filter(is_doubtful).flat_map(with_control).flatten();
        wanted.collect::<BTreeSet<_>>().into_iter().collect()
    }

    /// Adds one round of measurements. A rate counts against a link only if it is also low beside
    /// that of its control in the same round: a disturbance that came after the usual rate was
    /// measured, and outlasts the retries, would otherwise be blamed on a card.
    pub(super) fn add_samples(&mut self, round: &HashMap<Direction, Sample>) {
        let networks = Networks::of(self);
        for direction @ (link, sender) in Vec::from_iter(self.directions()) {
            let Some(mut sample) = round.get(&direction).copied() else { continue };
            let control = networks.of_card(self.ends(direction)[0]).control;
            if let Some(control) = control.and_then(|control| round.get(&control)) {
                sample.is_link_limited &= sample.gbits_s < LOW * control.gbits_s;
            }
            self.links[link].samples[sender].push(sample);
        }
    }
}

/// A network of two cards has no others to be compared with, so it is held to the slower direction
/// of any other such network whose cards report the same speed.
fn compare_lone_links(survey: &Survey, cards: &BTreeMap<End, Member>, networks: &mut [Network]) {
    let speed_and_rate = |network: &Network| {
        let [one, other] = network.cards[..] else { return None };
        let [sent, received] = cards[&one].best_gbits_s(survey);
        Some((survey.card(one).mbits_s.min(survey.card(other).mbits_s)?, sent?.min(received?)))
    };
    let lone: Vec<_> = networks.iter().filter_map(speed_and_rate).collect();
    for network in networks {
        let Some((own, _)) = speed_and_rate(network) else { continue };
        let rates = lone.iter().filter(|(speed, _)| *speed == own).map(|&(_, gbits_s)| gbits_s);
        network.usual_gbits_s = rates.fold(network.usual_gbits_s, f64::max);
    }
}

/// The higher one, of an even number.
pub fn median(values: impl Iterator<Item = f64>) -> Option<f64> {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied()
}
