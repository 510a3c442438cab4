// Works off a subscription, at least once. Start as many as you like:
//
//	tidelog subscription create orders mail
//	go run ./worker --server 127.0.0.1:7650 --topic orders --subscription mail
package main

import (
	"bytes"
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"math"

	"google.golang.org/grpc"

	tidelog "tidelog/v1"
)

// How many messages this worker holds at once. It must finish them all within the subscription's visibility timeout.
const credit = 10

func handle(message *tidelog.StoredMessage) error {
	if !bytes.ContainsRune(message.Body, '@') {
		return errors.New("not an address")
	}
	fmt.Printf("mailed %s\n", message.Body)
	return nil
}

// After a nack the message comes again, until it is out of attempts and becomes a dead letter.
func attempt(delivery *tidelog.Delivery) *tidelog.Settlement {
	receipts := []string{delivery.Receipt}
	if err := handle(delivery.Message); err != nil {
		fmt.Printf("attempt %d has failed: %v\n", delivery.Attempt, err)
		return &tidelog.Settlement{Action: tidelog.Action_ACTION_NACK, Receipts: receipts, Reason: err.Error()}
	}
	return &tidelog.Settlement{Action: tidelog.Action_ACTION_ACK, Receipts: receipts}
}

// work handles count deliveries, and waits until their settlements are durable.
func work(broker tidelog.SubscriptionsClient, topic, subscription string, count int) error {
	stream, err := broker.Work(context.Background())
	if err != nil {
		return err
	}
	// Here and below, Recv reports why a stream has failed.
	open := &tidelog.Open{Topic: topic, Subscription: subscription, Credit: &tidelog.Credit{Messages: credit}}
	_ = stream.Send(&tidelog.WorkRequest{Request: &tidelog.WorkRequest_Open{Open: open}})
	for {
		response, err := stream.Recv()
		if err == io.EOF {
			return nil
		} else if err != nil {
			return err
		}
		for _, delivery := range response.GetReceived().GetDeliveries() {
			if count > 0 {
				_ = stream.Send(&tidelog.WorkRequest{Request: &tidelog.WorkRequest_Settle{Settle: attempt(delivery)}})
				count--
			}
		}
		if count == 0 {
			// The broker answers what it has been sent, ends the stream, and gives the rest to other workers.
			_ = stream.CloseSend()
		}
	}
}

func main() {
	server := flag.String("server", "127.0.0.1:7650", "any broker, as HOST:PORT")
	topic := flag.String("topic", "orders", "the subscription's topic")
	subscription := flag.String("subscription", "mail", "what to work off")
	count := flag.Int("count", math.MaxInt, "stop after this many deliveries")
	flag.Parse()

	connection, err := grpc.Dial(*server, grpc.WithInsecure())
	if err != nil {
		log.Fatal(err)
	}
	defer connection.Close()
	if err := work(tidelog.NewSubscriptionsClient(connection), *topic, *subscription, *count); err != nil {
		log.Fatal(err)
	}
}
