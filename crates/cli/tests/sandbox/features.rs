//! The manual says of each provider what it declares.

use sandmount::internal::{Feature, PROVIDERS, provider};

#[test]
fn the_table_of_providers_is_true() {
    let page = include_str!("../../../../docs/providers.md");
    let cells =
        |line: &'static str| line.trim_matches('|').split('|').map(|cell| cell.trim_matches([' ', '`']));
    let mut lines = page.lines().skip_while(|line| !line.starts_with("| It can"));
    let names: Vec<_> = cells(lines.next().unwrap()).skip(1).collect();
    assert_eq!(names.len(), PROVIDERS.len());

    let rows = lines.skip(1).take_while(|line| line.starts_with('|'));
    let declared = Feature::ALL.iter().map(|feature| {
        let answers =
            names.iter().map(|name| if provider(Some(name)).unwrap().has(*feature) { "yes" } else { "no" });
        [feature.action()].into_iter().chain(answers).collect::<Vec<_>>()
    });
    assert_eq!(
        rows.map(|row| cells(row).collect::<Vec<_>>()).collect::<Vec<_>>(),
        declared.collect::<Vec<_>>()
    );
}
