use super::*;
use crate::control::nodes::LOSE_BOOKIE_AFTER;

const NEXT: u32 = Release::FORMAT + 1;

fn upgraded(id: NodeId, role: NodeRole) -> Registration {
    Registration { release: Release { version: "next".to_owned(), format: NEXT }, ..registration(id, role) }
}

#[test]
fn every_node_that_may_still_read_holds_the_format_back() {
    let mut leader = Leader::with_brokers(2);
    let raised = |leader: &mut Leader| {
        leader.run(Command::RaiseFormat { format: NEXT });
        leader.catalog.format()
    };
    BOOKIES[..2].iter().for_each(|id| leader.hear(upgraded(*id, NodeRole::Bookie)));
    leader.hear(upgraded(NodeId(1), NodeRole::Broker));
    leader.lose(BOOKIES[2]);
    assert_eq!(raised(&mut leader), Release::FORMAT);
    leader.lose(NodeId(2));
    assert_eq!(raised(&mut leader), Release::FORMAT, "a bookie that is down may return as it was");
    leader.wait(LOSE_BOOKIE_AFTER);
    assert_eq!(raised(&mut leader), NEXT);

    leader.hear(registration(NodeId(3), NodeRole::Broker));
    assert!(leader.catalog.node(NodeId(3)).is_none());
    leader.run(Command::RaiseFormat { format: 1 });
    assert_eq!(leader.catalog.format(), NEXT);
}
