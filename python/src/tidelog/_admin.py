"""Single calls about topics, subscriptions and groups. Descriptions are the messages of the .proto files."""

from datetime import datetime
from typing import Unpack

from google.protobuf.message import Message as Wire

from ._brokers import CALL_SECONDS, Answer, Brokers
from ._messages import Fetched, Message
from ._settings import (
    Duration,
    Position,
    SubscriptionSettings,
    TopicSettings,
    duration,
    moment,
    position,
    seconds,
    to_wire,
)
from .v1 import cluster_pb2, groups_pb2, messages_pb2, topics_pb2
from .v1 import subscriptions_pb2 as queues


class Admin:
    """A call is tried for 15 seconds. One that is not safe to repeat raises `OutcomeUnknown` if its answer is lost."""

    def __init__(self, brokers: Brokers) -> None:
        self._brokers = brokers

    def call(self, request: Wire, answer: type[Answer]) -> Answer:
        """Makes any single call of `tidelog.v1`, such as one about tokens."""
        return self._brokers.call(request, answer, is_repeatable=False)

    def cluster(self) -> cluster_pb2.GetClusterResponse:
        return self.call(cluster_pb2.GetClusterRequest(), cluster_pb2.GetClusterResponse)

    def create_topic(self, name: str, **settings: Unpack[TopicSettings]) -> topics_pb2.Topic:
        """Succeeds too if the topic exists with these settings."""
        request = topics_pb2.CreateTopicRequest(name=name, settings=to_wire(topics_pb2.TopicSettings, settings))
        return self._brokers.call(request, topics_pb2.CreateTopicResponse).topic

    def update_topic(self, name: str, **settings: Unpack[TopicSettings]) -> topics_pb2.Topic:
        request = topics_pb2.UpdateTopicRequest(name=name, settings=to_wire(topics_pb2.TopicSettings, settings))
        return self._brokers.call(request, topics_pb2.UpdateTopicResponse).topic

    def topic(self, name: str) -> topics_pb2.Topic:
        return self.call(topics_pb2.GetTopicRequest(name=name), topics_pb2.GetTopicResponse).topic

    def topics(self) -> list[topics_pb2.Topic]:
        pages = [self.call(topics_pb2.ListTopicsRequest(), topics_pb2.ListTopicsResponse)]
        while token := pages[-1].next_page_token:
            pages.append(self.call(topics_pb2.ListTopicsRequest(page_token=token), topics_pb2.ListTopicsResponse))
        return [topic for page in pages for topic in page.topics]

    def delete_topic(self, name: str, *, erase: bool = False) -> None:
        """Unless it is erased, it can be restored for a time."""
        self.call(topics_pb2.DeleteTopicRequest(name=name, erase=erase), topics_pb2.DeleteTopicResponse)

    def restore_topic(self, name: str, *, new_name: str = "") -> topics_pb2.Topic:
        request = topics_pb2.RestoreTopicRequest(name=name, new_name=new_name)
        return self.call(request, topics_pb2.RestoreTopicResponse).topic

    def fetch(
        self, topic: str, partition: int = 0, start: Position = "earliest", *, most: int = 100, wait: Duration = 0
    ) -> Fetched:
        """Reads one partition without a group, and waits so long for a first message."""
        request = messages_pb2.FetchRequest(
            topic=topic, partition=partition, max_messages=most, wait=duration(wait), **position(start)
        )
        answer = self._brokers.call(request, messages_pb2.FetchResponse, CALL_SECONDS + seconds(wait))
        return Fetched([Message(topic, it) for it in answer.messages], answer.next_offset, answer.end)

    def create_subscription(
        self, topic: str, name: str, **settings: Unpack[SubscriptionSettings]
    ) -> queues.Subscription:
        """Succeeds too if the subscription exists with these settings."""
        wired = to_wire(queues.SubscriptionSettings, settings)
        request = queues.CreateSubscriptionRequest(topic=topic, name=name, settings=wired)
        return self._brokers.call(request, queues.CreateSubscriptionResponse).subscription

    def update_subscription(
        self, topic: str, name: str, **settings: Unpack[SubscriptionSettings]
    ) -> queues.Subscription:
        wired = to_wire(queues.SubscriptionSettings, settings)
        request = queues.UpdateSubscriptionRequest(topic=topic, name=name, settings=wired)
        return self._brokers.call(request, queues.UpdateSubscriptionResponse).subscription

    def subscription(self, topic: str, name: str, *, with_workers: bool = False) -> queues.Subscription:
        request = queues.GetSubscriptionRequest(topic=topic, name=name, with_workers=with_workers)
        return self.call(request, queues.GetSubscriptionResponse).subscription

    def subscriptions(self, topic: str) -> list[queues.Subscription]:
        request = queues.ListSubscriptionsRequest(topic=topic)
        return list(self.call(request, queues.ListSubscriptionsResponse).subscriptions)

    def delete_subscription(self, topic: str, name: str, *, erase: bool = False) -> None:
        """Unless it is erased, it can be restored for a time."""
        request = queues.DeleteSubscriptionRequest(topic=topic, name=name, erase=erase)
        self.call(request, queues.DeleteSubscriptionResponse)

    def restore_subscription(self, topic: str, name: str, *, new_name: str = "") -> queues.Subscription:
        request = queues.RestoreSubscriptionRequest(topic=topic, name=name, new_name=new_name)
        return self.call(request, queues.RestoreSubscriptionResponse).subscription

    def seek_subscription(self, topic: str, name: str, to: Position) -> None:
        """Messages before the position are then settled, and those from it on are new."""
        request = queues.SeekSubscriptionRequest(topic=topic, subscription=name, to=position(to))
        self.call(request, queues.SeekSubscriptionResponse)

    def redrive(
        self,
        topic: str,
        subscription: str,
        *,
        reason: str = "",
        key: str | bytes | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        count: int | None = None,
    ) -> int:
        """Gives a subscription its dead letters back, or the oldest `count` of those that fit. Returns their number."""
        if count == 0:
            return 0
        choice = queues.RedriveChoice(
            reason=reason,
            key=key.encode() if isinstance(key, str) else key,
            since=since and moment(since),
            until=until and moment(until),
            count=count,
        )
        request = queues.RedriveSubscriptionRequest(topic=topic, subscription=subscription, choice=choice)
        return self.call(request, queues.RedriveSubscriptionResponse).redriven

    def purge(self, topic: str, subscription: str, *, dead_letters: bool = False) -> int:
        """Drops the backlog or the dead letters, and returns their number."""
        request = queues.PurgeSubscriptionRequest(topic=topic, subscription=subscription, dead_letters=dead_letters)
        return self.call(request, queues.PurgeSubscriptionResponse).purged

    def explain(self, topic: str, subscription: str, partition: int, offset: int) -> queues.Explanation:
        """Tells why a message is not being delivered."""
        request = queues.ExplainRequest(topic=topic, subscription=subscription, partition=partition, offset=offset)
        return self.call(request, queues.ExplainResponse).explanation

    def group(self, name: str) -> groups_pb2.Group:
        return self.call(groups_pb2.GetGroupRequest(name=name), groups_pb2.GetGroupResponse).group

    def groups(self) -> list[groups_pb2.Group]:
        pages = [self.call(groups_pb2.ListGroupsRequest(), groups_pb2.ListGroupsResponse)]
        while token := pages[-1].next_page_token:
            pages.append(self.call(groups_pb2.ListGroupsRequest(page_token=token), groups_pb2.ListGroupsResponse))
        return [group for page in pages for group in page.groups]

    def seek_group(self, name: str, to: Position, *, topic: str = "") -> list[groups_pb2.Move]:
        """Moves a group that has no members, in one topic or in all that it reads."""
        request = groups_pb2.SeekGroupRequest(group=name, to=position(to), topic=topic)
        return list(self.call(request, groups_pb2.SeekGroupResponse).moves)

    def delete_group(self, name: str) -> None:
        self.call(groups_pb2.DeleteGroupRequest(name=name), groups_pb2.DeleteGroupResponse)
