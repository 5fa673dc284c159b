//! A map from names, made for names that come in the same order step after step.
//!
//! With thousands of tensors, every lookup in a hash table is a cache miss. Here a name keeps its
//! row between steps, and each row remembers which was asked for next. A repeated step then walks
//! through memory in order and hashes nothing.

use std::ptr;

use foldhash::HashMap;

use crate::Name;

/// Rows that are not in use are kept until there are this many, or as many as are in use.
const SPARE_ROWS: usize = 16_384;

/// Every name has a value, which is the default until it is changed.
pub struct NameTable<V> {
    rows: Vec<Row<V>>,
    places: HashMap<Name, usize>,
    /// The row that was last asked for.
    last: usize,
    /// A value for which this is false may go back to the default.
    is_in_use: fn(&V) -> bool,
    sweep_at: usize,
}

struct Row<V> {
    name: Name,
    next: usize,
    value: V,
}

impl<V: Default> NameTable<V> {
    /// An empty table.
    pub fn new(is_in_use: fn(&V) -> bool) -> Self {
        NameTable {
            rows: Vec::new(),
            places: HashMap::default(),
            last: 0,
            is_in_use,
            sweep_at: SPARE_ROWS,
        }
    }

    /// The value of `name`, unless it has no row.
    #[inline]
    pub fn find(&mut self, name: &str) -> Option<&mut V> {
        let place = self.locate(name)?;
        Some(&mut self.rows[place].value)
    }

    /// The value of `name`, which gets a row if need be.
    #[inline]
    pub fn entry(&mut self, name: &Name) -> &mut V {
        let place = self.locate(name).unwrap_or_else(|| self.add(name));
        &mut self.rows[place].value
    }

    /// The names and values that are in use.
    pub fn iter(&self) -> impl Iterator<Item = (&Name, &V)> + Clone {
        self.rows
            .iter()
            .filter(|row| (self.is_in_use)(&row.value))
            .map(|row| (&row.name, &row.value))
    }

    /// The values that are in use, and the others that are not forgotten yet.
    pub fn values(&self) -> impl Iterator<Item = &V> {
        self.rows.iter().map(|row| &row.value)
    }

    /// Takes out every value.
    pub fn drain(&mut self) -> impl Iterator<Item = V> {
        self.places.clear();
        self.rows.drain(..).map(|row| row.value)
    }

    #[inline]
    fn locate(&mut self, name: &str) -> Option<usize> {
        let guess = self.rows.get(self.last).map_or(0, |last| last.next);
        match self.rows.get(guess) {
            Some(row) if ptr::eq(&*row.name, name) || *row.name == *name => self.last = guess,
            _ => self.visit(*self.places.get(name)?),
        }
        Some(self.last)
    }

    fn visit(&mut self, place: usize) {
        if let Some(last) = self.rows.get_mut(self.last) {
            last.next = place;
        }
        self.last = place;
    }

    fn add(&mut self, name: &Name) -> usize {
        if self.rows.len() >= self.sweep_at {
            self.rows.retain(|row| (self.is_in_use)(&row.value));
            self.places.clear();
            self.places
                .extend(self.rows.iter().enumerate().map(|(place, row)| (row.name.clone(), place)));
            self.sweep_at = self.rows.len() + self.rows.len().max(SPARE_ROWS);
        }
        let place = self.rows.len();
        self.places.insert(name.clone(), place);
        self.rows.push(Row { name: name.clone(), next: place, value: V::default() });
        self.visit(place);
        place
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn it_acts_as_a_map_and_forgets_what_is_not_in_use() {
        let (mut table, mut model) = (NameTable::new(|&value: &u32| value > 0), BTreeMap::new());
        let mut random = fastrand::Rng::with_seed(1);
        for turn in 1..200_000u32 {
            let number = [turn % 50, random.u32(..50), turn][random.usize(..3)];
            let name: Name = number.to_string().into();
            let known = model.remove(&name).unwrap_or(0);
            assert_eq!(table.find(&name).map_or(0, |value| *value), known);
            *table.entry(&name) = if number < 50 && random.bool() { turn } else { 0 };
            model.extend(Some((name.clone(), *table.entry(&name))).filter(|&(_, value)| value > 0));
        }
        assert!(table.rows.len() <= SPARE_ROWS + 50 && table.places.len() == table.rows.len());
        assert_eq!(
            BTreeMap::from_iter(table.iter().map(|(name, &value)| (name.clone(), value))),
            model
        );
    }
}
