//! DNS for a sandbox that has rules and no proxy. Nothing is looked up: each name gets an address that stands
//! for it, so that a connection to that address can be judged by name, and only then looked up.

use std::net::{IpAddr, Ipv4Addr};

use sandmount_spec::Host;

/// From a range that no real network should use.
const FIRST: u32 = Ipv4Addr::new(198, 18, 0, 1).to_bits();
/// Past this, the oldest name gives up its address.
const MAX_NAMES: usize = 4096;
const HEADER_LEN: usize = 12;
/// The type `A` in the class `IN`.
const ADDRESS: [u8; 4] = [0, 1, 0, 1];

#[derive(Default)]
pub(super) struct Names {
    names: Vec<Host>,
    next: usize,
}

impl Names {
    /// The name that an address stands for.
    pub(super) fn at(&self, address: IpAddr) -> Option<Host> {
        let IpAddr::V4(address) = address else { return None };
        self.names.get(address.to_bits().checked_sub(FIRST)? as usize).cloned()
    }

    fn address_of(&mut self, name: Host) -> u32 {
        let place = self.names.iter().position(|known| *known == name).unwrap_or_else(|| {
            let place = self.next;
            self.next = (place + 1) % MAX_NAMES;
            match self.names.get_mut(place) {
                Some(oldest) => *oldest = name,
                None => self.names.push(name),
            }
            place
        });
        FIRST + place as u32
    }

    /// `None` if it is not a query for one host name. A name has one IPv4 address, and no other record.
    pub(super) fn answer(&mut self, query: &[u8]) -> Option<Vec<u8>> {
        let (header, mut rest) = query.split_at_checked(HEADER_LEN)?;
        if header[2] & 0xf8 != 0 || header[4..6] != [0, 1] {
            return None;
        }
        let mut labels = Vec::new();
        while let [len @ 1..=u8::MAX, after @ ..] = rest {
            let (label, after) = after.split_at_checked((*len).into())?;
            labels.push(str::from_utf8(label).ok()?);
            rest = after;
        }
        let wants_address = rest.get(1..5)? == ADDRESS;
        let question = &query[HEADER_LEN..query.len() - rest.len() + 5];
        let name = labels.join(".").parse().ok().filter(|name| matches!(name, Host::Name(_)))?;
        // A response from a server that recurses, with the question and at most one record.
        let counts = [0, 1, 0, wants_address.into(), 0, 0, 0, 0];
        let mut answer = [&header[..2], &[0x80 | header[2] & 1, 0x80], &counts, question].concat();
        if wants_address {
            let (same_name, seconds, len) = ([0xc0, HEADER_LEN as u8], [0, 0, 0, 1], [0, 4]);
            let address = self.address_of(name).to_be_bytes();
            answer.extend([&same_name[..], &ADDRESS, &seconds, &len, &address].concat());
        }
        Some(answer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn query(name: &str, kind: u8) -> Vec<u8> {
        let labels = name.split('.').flat_map(|label| [&[label.len() as u8], label.as_bytes()].concat());
        [7, 7, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0].into_iter().chain(labels).chain([0, 0, kind, 0, 1]).collect()
    }

    fn look_up(names: &mut Names, name: &str) -> IpAddr {
        (*names.answer(&query(name, 1)).unwrap().last_chunk::<4>().unwrap()).into()
    }

    #[test]
    fn an_address_stands_for_its_name_until_it_is_the_oldest() {
        let mut names = Names::default();
        let first = look_up(&mut names, "Example.com");
        assert_eq!(look_up(&mut names, "example.com"), first);
        assert_eq!(names.at(first), "example.com".parse().ok());
        (1..MAX_NAMES).for_each(|count| assert_ne!(look_up(&mut names, &format!("n{count}.test")), first));
        assert_eq!(look_up(&mut names, "last.test"), first);
        assert_eq!(names.at([198, 19, 0, 1].into()), None);
    }

    #[test]
    fn other_types_have_no_record_and_a_cut_query_has_no_answer() {
        let (mut names, query) = (Names::default(), query("example.com", 28));
        assert_eq!(names.answer(&query).unwrap()[2..8], [0x81, 0x80, 0, 1, 0, 0]);
        assert!((0..query.len()).all(|len| names.answer(&query[..len]).is_none()));
    }
}
