package main

import (
	"context"
	"errors"
	"log"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
)

type franz struct{ target }

func (f franz) connect(options ...kgo.Opt) *kgo.Client {
	client, err := kgo.NewClient(append(options, kgo.SeedBrokers(f.brokers...))...)
	check("making a client", err)
	return client
}

func (f franz) createTopic() {
	admin := kadm.NewClient(f.connect())
	defer admin.Close()
	_, err := admin.CreateTopic(context.Background(), partitions, f.replicas, nil, f.topic)
	check("creating the topic", err)
}

func (f franz) startConsumer(book *ledger) func() {
	announce := func(_ context.Context, _ *kgo.Client, given map[string][]int32) { book.assigned(given[f.topic]) }
	// It starts at the earliest offset by default.
	client := f.connect(kgo.ConsumerGroup(f.group), kgo.ConsumeTopics(f.topic), kgo.OnPartitionsAssigned(announce))
	polling, stop := context.WithCancel(context.Background())
	stopped := make(chan struct{})
	go func() {
		defer close(stopped)
		// Only the next poll lets the records of the last be committed, so the loop ends on a cancelled one.
		for {
			fetches := client.PollFetches(polling)
			if errors.Is(fetches.Err0(), context.Canceled) {
				return
			}
			fetches.EachError(func(_ string, _ int32, err error) {
				if !franzRejoinsAfter(err) {
					check("polling", err)
				}
				log.Printf("polling: %v", err)
			})
			for record := range fetches.RecordsAll() {
				book.read(record.Partition, record.Offset, string(record.Value))
			}
		}
	}()
	return func() {
		stop()
		<-stopped
		client.Close()
	}
}

// A poll also tells of a lost session. That is ordinary, unless a broker has refused the member for good.
func franzRejoinsAfter(err error) bool {
	if _, lost := errors.AsType[*kgo.ErrGroupSession](err); !lost {
		return false
	}
	code, answered := errors.AsType[*kerr.Error](err)
	return !answered || code.Retriable ||
		code == kerr.UnknownMemberID || code == kerr.IllegalGeneration || code == kerr.RebalanceInProgress
}

func (f franz) publish(messages <-chan message, book *ledger) {
	client := f.connect(kgo.DefaultProduceTopic(f.topic))
	defer client.Close()
	for next := range messages {
		client.Produce(context.Background(), kgo.KeyStringRecord(next.key, next.body), func(sent *kgo.Record, err error) {
			if err != nil {
				book.failed(next.body, err)
			} else {
				book.confirmed(sent.Partition, sent.Offset, next.body)
			}
		})
	}
	check("flushing", client.Flush(context.Background()))
}

func (f franz) committed() map[int32]int64 {
	admin := kadm.NewClient(f.connect())
	defer admin.Close()
	topics, err := admin.ListTopics(context.Background(), f.topic)
	check("describing the topic", errors.Join(err, topics.Error()))
	offsets, err := admin.FetchOffsets(context.Background(), f.group)
	check("listing offsets", errors.Join(err, offsets.Error()))
	committed := map[int32]int64{}
	for partition := range topics[f.topic].Partitions {
		committed[partition] = -1
		if offset, found := offsets.Lookup(f.topic, partition); found {
			committed[partition] = offset.At
		}
	}
	return committed
}
