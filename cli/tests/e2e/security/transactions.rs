//! Who may use a transactional id, and see or abort what is open under it.

use tidelog_client::{ErrorCode, Message, TransactorOptions};

use super::Secured;

#[test]
fn a_token_has_only_its_own_transactional_ids_and_topics() {
    let (secured, runtime) = (Secured::with_orders(), tokio::runtime::Runtime::new().unwrap());
    let tokens = ["shop --produce orders --transactional-id shop*", "rival --produce orders --transactional-id rival*"];
    let [shop, rival] = tokens.map(|it| runtime.block_on(secured.client(&secured.token(it))));
    let denied = Some(ErrorCode::PermissionDenied);
    runtime.block_on(async {
        let options = TransactorOptions::default().name("shop-1");
        let mut transactor = shop.transactor(options.clone()).await.unwrap();
        let mut transaction = transactor.begin().await.unwrap();
        transaction.publish("orders", [Message::new("placed")]).await.unwrap();
        assert_eq!(transaction.publish("refunds", [Message::new("forged")]).await.err().map(|it| it.code), denied);

        let open = shop.transactions(None).await.unwrap().transactions;
        assert_eq!((open.len(), rival.transactions(None).await.unwrap().total), (1, 0));
        assert_eq!(rival.transactor(options).await.err().map(|it| it.code), denied);
        assert_eq!(rival.abort_transaction(&open[0].id).await.err().map(|it| it.code), denied);
        transaction.commit().await.unwrap();
    });
}
