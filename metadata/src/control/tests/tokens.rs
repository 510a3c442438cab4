use std::sync::Arc;

use tidelog_proto::access::{Digest, Token, TokenSettings};

use super::*;

#[test]
fn a_name_has_one_token_and_a_late_revocation_spares_its_successor() {
    let mut leader = Leader::with_brokers(1);
    let token = Arc::new(Token { name: "shop".to_owned(), settings: TokenSettings::all(), created_at: None });
    let create = |secret| Command::CreateToken { digest: Digest([secret; 32]), token: token.clone() };
    let revoke = Command::RevokeToken { digest: Digest([1; 32]) };
    leader.run(create(1));
    assert_eq!(leader.rejection(create(2)).code, ErrorCode::Conflict);
    leader.run(revoke.clone());
    leader.run(create(2));
    leader.run(revoke);
    assert_eq!(leader.catalog.tokens().map(|(digest, _)| digest.0[0]).collect::<Vec<_>>(), [2]);
    assert_eq!(leader.catalog.counters().revoked_tokens, 1);
}
