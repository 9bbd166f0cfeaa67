//! How a level has gone from one live report to the next.

use std::collections::BTreeMap;
use std::hash::Hash;

use crate::base::{HashMap, sort_by_key};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Course {
    pub since_first: i64,
    pub since_last: i64,
    /// How many reports ago it last passed its highest level, and the longest that it has waited before.
    rest: u32,
    longest_rest: u32,
    rises: u32,
    highest: i64,
}

impl Course {
    /// The course after one more report.
    pub fn then(self, since_first: i64, since_last: i64) -> Self {
        let this = Self { since_first, since_last, ..self };
        match since_first > self.highest {
            true => {
                // The wait for a first rise says nothing of the next.
                let longest_rest =
                    if self.rises == 0 { 0 } else { self.longest_rest.max(self.rest + 1) };
                Self { rest: 0, longest_rest, rises: self.rises + 1, highest: since_first, ..this }
            }
            false => Self { rest: self.rest + 1, ..this },
        }
    }

    /// A buffer that doubles rests twice as long each time.
    pub fn is_rising(&self) -> bool {
        self.since_first > 0
            && (self.rest == 0 || (self.rises > 1 && self.rest < 2 * self.longest_rest))
    }

    /// Whether it has risen more than once, and is still rising.
    pub fn keeps_rising(&self) -> bool {
        self.rises > 1 && self.is_rising()
    }

    pub fn has_grown(&self) -> bool {
        self.since_first > 0
    }
}

/// The courses of some levels, of which a missing one is 0.
pub struct Courses<K>(Option<HashMap<K, (i64, Course)>>);

impl<K> Default for Courses<K> {
    fn default() -> Self {
        Self(None)
    }
}

impl<K: Ord + Hash + Clone> Courses<K> {
    /// Notes the levels of one report. The first gives no courses.
    pub fn note(&mut self, levels: impl IntoIterator<Item = (K, i64)>) -> BTreeMap<K, Course> {
        let (mut levels, mut courses) = (HashMap::from_iter(levels), BTreeMap::new());
        let Some(known) = &mut self.0 else {
            let first = |(key, level)| (key, (level, Course::default()));
            self.0 = Some(levels.into_iter().map(first).collect());
            return courses;
        };
        // A long run may see ever new keys, so those that are gone and never counted are forgotten.
        known.retain(|key, (first, _)| *first != 0 || levels.contains_key(key));
        known.keys().for_each(|key| _ = levels.entry(key.clone()).or_default());
        for (key, level) in levels {
            let (first, course) = known.entry(key.clone()).or_default();
            *course = course.then(level - *first, level - *first - course.since_first);
            courses.insert(key, *course);
        }
        courses
    }
}

/// Takes what has only moved out of the growth of `courses`. `lost` is what all others have lost since
/// the first report.
///
/// One that has risen again and again keeps its growth, since a leak is no smaller for a buffer that was
/// freed elsewhere.
pub fn discount_moves<'a>(courses: impl IntoIterator<Item = &'a mut Course>, mut lost: i64) {
    let mut courses =
        Vec::from_iter(courses.into_iter().filter(|it| it.has_grown() && it.rises < 3));
    sort_by_key(&mut courses, |it| (it.rises, it.since_first.abs_diff(lost)));
    for course in courses {
        // A small loss elsewhere is no sign that this one has come from there.
        let moved = if 2 * lost >= course.since_first { course.since_first.min(lost) } else { 0 };
        (course.since_first, lost) = (course.since_first - moved, lost - moved);
        course.since_last = course.since_last.min(course.since_first);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn course(levels: &[i64]) -> Course {
        let mut courses = Courses::default();
        levels.iter().filter_map(|&level| courses.note([((), level)]).remove(&())).last().unwrap()
    }

    #[test]
    fn a_buffer_that_doubles_is_still_rising_and_a_full_cache_is_not() {
        assert!(course(&[1, 2, 4, 4, 8, 8, 8, 8]).is_rising());
        assert!(!course(&[1, 2, 3, 4, 4, 4]).is_rising() && !course(&[0, 0, 0, 9, 9]).is_rising());
        assert!(!course(&[0, 9, 0, 9, 0, 9]).is_rising());
    }

    #[test]
    fn a_move_is_discounted_and_a_leak_beside_it_is_not() {
        let mut courses =
            [course(&[0, 10, 20, 30]), course(&[0, 0, 500, 500]), course(&[0, 0, 0, 70])];
        discount_moves(&mut courses, 500);
        assert_eq!(courses.map(|it| it.since_first), [30, 0, 70]);
    }
}
