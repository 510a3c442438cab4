use std::sync::Arc;

use tidelog_proto::access::{Digest, Token, TokenSettings};

use super::*;
use crate::Credential;

fn secret(number: u8, is_replaced: bool) -> Arc<Credential> {
    let token = Token { name: "shop".to_owned(), settings: TokenSettings::all(), created_at: None, expires_at: None };
    Arc::new(Credential {
        digest: Digest([number; 32]),
        token: Arc::new(token),
        is_replaced,
        scram: Default::default(),
    })
}

fn secrets(leader: &Leader) -> Vec<u8> {
    leader.catalog.credentials().map(|it| it.digest.0[0]).collect()
}

#[test]
fn a_name_has_one_token_and_a_late_revocation_spares_its_successor() {
    let mut leader = Leader::with_brokers(1);
    let create = |number| Command::CreateToken { credential: secret(number, false) };
    let revoke = Command::RevokeToken { digest: Digest([1; 32]) };
    leader.run(create(1));
    assert_eq!(leader.rejection(create(2)).code, ErrorCode::Conflict);
    leader.run(revoke.clone());
    leader.run(create(2));
    leader.run(revoke);
    assert_eq!((secrets(&leader), leader.catalog.counters().token_changes), (vec![2], 1));
}

#[test]
fn a_token_keeps_its_last_two_secrets_and_loses_both_when_either_is_revoked() {
    let mut leader = Leader::with_brokers(1);
    let rotate = |former, next| Command::RotateToken { former: secret(former, true), next: secret(next, false) };
    leader.run(Command::CreateToken { credential: secret(1, false) });
    leader.run(rotate(1, 2));
    leader.run(rotate(1, 2));
    assert_eq!(leader.rejection(rotate(1, 3)).code, ErrorCode::Conflict);
    leader.run(rotate(2, 3));
    assert_eq!(secrets(&leader), [2, 3]);
    leader.run(Command::RevokeToken { digest: Digest([2; 32]) });
    assert_eq!(leader.rejection(rotate(3, 4)).code, ErrorCode::Conflict);
    assert!(secrets(&leader).is_empty());
}
