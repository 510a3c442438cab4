//! The `Transactions` service.

use tidelog_broker_doors::trace_headers;

use tidelog_broker_engine::services::transactions::Protocol;
use tidelog_proto::transaction::Actions;
use tidelog_proto::wire::v1;
use tidelog_proto::{Error, Result, duration_from_wire, limits};
use tonic::{Request, Response};

use super::messages::{publish_response, submission};
use super::{Answer, Grpc};

#[tonic::async_trait]
impl v1::transactions_server::Transactions for Grpc {
    async fn begin(&self, request: Request<v1::BeginRequest>) -> Answer<v1::BeginResponse> {
        let (services, caller, v1::BeginRequest { name, timeout }) = self.open(request)?;
        let timeout =
            timeout.map_or(Ok(limits::DEFAULT_TRANSACTION_TIMEOUT), |it| duration_from_wire("timeout", it))?;
        let transaction =
            services.transactions.begin(&caller, Some(name).filter(|it| !it.is_empty()), timeout, None).await?;
        Ok(Response::new(v1::BeginResponse { transaction: Some(transaction) }))
    }

    async fn step(&self, request: Request<v1::StepRequest>) -> Answer<v1::StepResponse> {
        let (caller, transaction) = (super::caller(&request), required(request.get_ref().transaction.clone())?);
        let (actions, _room) = self.actions(request.map(|it| it.actions))?;
        let published = self.engine.services()?.transactions.step(&caller, transaction, actions).await?;
        Ok(Response::new(v1::StepResponse { published: published.into_iter().map(publish_response).collect() }))
    }

    async fn commit_transaction(
        &self,
        request: Request<v1::CommitTransactionRequest>,
    ) -> Answer<v1::CommitTransactionResponse> {
        let (services, caller, request) = self.open(request)?;
        let next = services.transactions.end(&caller, &required(request.transaction)?, true, Protocol::Native).await?;
        Ok(Response::new(v1::CommitTransactionResponse { next }))
    }

    async fn abort_transaction(
        &self,
        request: Request<v1::AbortTransactionRequest>,
    ) -> Answer<v1::AbortTransactionResponse> {
        let (services, caller, request) = self.open(request)?;
        let next = services.transactions.end(&caller, &required(request.transaction)?, false, Protocol::Native).await?;
        Ok(Response::new(v1::AbortTransactionResponse { next }))
    }

    async fn transact(&self, request: Request<v1::TransactRequest>) -> Answer<v1::TransactResponse> {
        let caller = super::caller(&request);
        let (actions, _room) = self.actions(request.map(|it| it.actions))?;
        let published = self.engine.services()?.transactions.transact(&caller, actions).await?;
        Ok(Response::new(v1::TransactResponse { published: published.into_iter().map(publish_response).collect() }))
    }

    async fn list_transactions(
        &self,
        request: Request<v1::ListTransactionsRequest>,
    ) -> Answer<v1::ListTransactionsResponse> {
        let (services, caller, request) = self.open(request)?;
        Ok(Response::new(services.transactions.list(&caller, &request.topic).await?))
    }

    async fn force_abort(&self, request: Request<v1::ForceAbortRequest>) -> Answer<v1::ForceAbortResponse> {
        let (services, caller, request) = self.open(request)?;
        services.transactions.force_abort(&caller, request.id.parse()?).await?;
        Ok(Response::new(v1::ForceAbortResponse {}))
    }
}

impl Grpc {
    /// Also returns what holds the request's room among the uploads.
    fn actions(&self, request: Request<Option<v1::Actions>>) -> Result<(Actions, tonic::Extensions)> {
        let (headers, room, actions) = request.into_parts();
        let v1::Actions { publish, ack, commit } = actions.unwrap_or_default();
        let (now, inherited) = (self.engine.env.clock.now().into(), trace_headers(headers.as_ref()));
        let publish = publish.into_iter().enumerate().map(|(index, v1::Publication { topic, messages })| {
            Ok((
                topic,
                submission(messages, now, &inherited)
                    .map_err(|error| error.within(format_args!("publication {index}")))?,
            ))
        });
        Ok((Actions { publish: publish.collect::<Result<_>>()?, ack, commit }, room))
    }
}

fn required(transaction: Option<v1::Transaction>) -> Result<v1::Transaction> {
    transaction.ok_or_else(|| {
        Error::invalid("`transaction` is missing; send the one that `Begin`, or the last end, has given")
    })
}
