package main

import (
	"context"
	"errors"
	"io"
	"log"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/IBM/sarama"
)

type saramaClient struct {
	target
	// Like many older applications, it names a version of Kafka and does not ask the broker what it serves.
	pinned bool
}

func (s saramaClient) config() *sarama.Config {
	config := sarama.NewConfig()
	config.Consumer.Offsets.Initial = sarama.OffsetOldest
	config.Producer.Return.Successes = true
	if s.pinned {
		config.Version = sarama.V2_4_0_0
		config.ApiVersionsRequest = false
	}
	return config
}

func (s saramaClient) admin() sarama.ClusterAdmin {
	admin, err := sarama.NewClusterAdmin(s.brokers, s.config())
	check("making an admin client", err)
	return admin
}

func (s saramaClient) createTopic() {
	admin := s.admin()
	defer admin.Close()
	detail := sarama.TopicDetail{NumPartitions: partitions, ReplicationFactor: s.replicas}
	check("creating the topic", admin.CreateTopic(s.topic, &detail, false))
}

func (s saramaClient) startConsumer(book *ledger) func() {
	config := s.config()
	group, err := sarama.NewConsumerGroup(s.brokers, s.group, config)
	check("making a consumer", err)
	consuming, stop := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() {
		// Each call lasts for one session, and joining again is left to the application.
		for consuming.Err() == nil {
			err := group.Consume(consuming, []string{s.topic}, saramaHandler{s.topic, book})
			if saramaMayRetry(err) {
				log.Printf("consuming: %v", err)
				time.Sleep(config.Consumer.Group.Rebalance.Retry.Backoff)
			} else {
				check("consuming", err)
			}
		}
	})
	return func() {
		stop()
		running.Wait()
		check("closing the consumer", group.Close())
	}
}

// Whether a session failed only because a broker was gone or its work was moving.
func saramaMayRetry(err error) bool {
	passing := []error{
		io.EOF, io.ErrUnexpectedEOF, sarama.ErrOutOfBrokers, sarama.ErrNotConnected,
		sarama.ErrConsumerCoordinatorNotAvailable, sarama.ErrNotCoordinatorForConsumer, sarama.ErrOffsetsLoadInProgress,
		sarama.ErrRebalanceInProgress, sarama.ErrLeaderNotAvailable, sarama.ErrNotLeaderForPartition,
	}
	_, network := errors.AsType[net.Error](err)
	return network || slices.ContainsFunc(passing, func(cause error) bool { return errors.Is(err, cause) })
}

type saramaHandler struct {
	topic string
	book  *ledger
}

func (h saramaHandler) Setup(session sarama.ConsumerGroupSession) error {
	h.book.assigned(session.Claims()[h.topic])
	return nil
}

func (saramaHandler) Cleanup(sarama.ConsumerGroupSession) error { return nil }

func (h saramaHandler) ConsumeClaim(session sarama.ConsumerGroupSession, claim sarama.ConsumerGroupClaim) error {
	for received := range claim.Messages() {
		session.MarkMessage(received, "")
		h.book.read(received.Partition, received.Offset, string(received.Value))
	}
	return nil
}

func (s saramaClient) publish(messages <-chan message, book *ledger) {
	producer, err := sarama.NewAsyncProducer(s.brokers, s.config())
	check("making a producer", err)
	var reporting sync.WaitGroup
	reporting.Go(func() {
		for sent := range producer.Successes() {
			book.confirmed(sent.Partition, sent.Offset, sent.Metadata.(string))
		}
	})
	reporting.Go(func() {
		for failure := range producer.Errors() {
			book.failed(failure.Msg.Metadata.(string), failure.Err)
		}
	})
	for next := range messages {
		key, body := sarama.StringEncoder(next.key), sarama.StringEncoder(next.body)
		producer.Input() <- &sarama.ProducerMessage{Topic: s.topic, Key: key, Value: body, Metadata: next.body}
	}
	producer.AsyncClose()
	reporting.Wait()
}

func (s saramaClient) committed() map[int32]int64 {
	admin := s.admin()
	defer admin.Close()
	topics, err := admin.DescribeTopics([]string{s.topic})
	check("describing the topic", err)
	checkCode("describing the topic", topics[0].Err)
	offsets, err := admin.ListConsumerGroupOffsets(s.group, nil)
	check("listing offsets", err)
	committed := map[int32]int64{}
	for _, partition := range topics[0].Partitions {
		committed[partition.ID] = -1
		if block := offsets.GetBlock(s.topic, partition.ID); block != nil {
			checkCode("listing offsets", block.Err)
			committed[partition.ID] = block.Offset
		}
	}
	return committed
}

func checkCode(doing string, code sarama.KError) {
	if code != sarama.ErrNoError {
		check(doing, code)
	}
}
