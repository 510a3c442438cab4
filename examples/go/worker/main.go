// Works off a subscription, at least once. It extends the visibility of what it holds, and outlasts its broker.
// Start as many as you like:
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
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/status"

	tidelog "tidelog/v1"
)

var (
	servers      = flag.String("server", "127.0.0.1:7650", "brokers to try in turn, as HOST:PORT,...")
	topic        = flag.String("topic", "orders", "the subscription's topic")
	subscription = flag.String("subscription", "mail", "what to work off")
	count        = flag.Int("count", math.MaxInt, "stop after this many deliveries")
	jobTime      = flag.Duration("job-time", 0, "how long sending a mail takes")
)

func handle(message *tidelog.StoredMessage) error {
	if !bytes.ContainsRune(message.Body, '@') {
		return errors.New("not an address")
	}
	time.Sleep(*jobTime)
	fmt.Printf("mailed %s\n", message.Body)
	return nil
}

func settle(action tidelog.Action, receipt, reason string) *tidelog.WorkRequest {
	settlement := &tidelog.Settlement{Action: action, Receipts: []string{receipt}, Reason: reason}
	return &tidelog.WorkRequest{Request: &tidelog.WorkRequest_Settle{Settle: settlement}}
}

// attempt extends the delivery for as long as the handler works, and returns its settlement. After a nack the message
// comes again, until it is out of attempts and becomes a dead letter.
func attempt(stream tidelog.Subscriptions_WorkClient, delivery *tidelog.Delivery, visibility time.Duration) *tidelog.WorkRequest {
	outcome := make(chan error)
	go func() { outcome <- handle(delivery.Message) }()
	for {
		select {
		case <-time.After(visibility / 4):
			_ = stream.Send(settle(tidelog.Action_ACTION_EXTEND, delivery.Receipt, ""))
		case err := <-outcome:
			if err != nil {
				fmt.Printf("attempt %d has failed: %v\n", delivery.Attempt, err)
				return settle(tidelog.Action_ACTION_NACK, delivery.Receipt, err.Error())
			}
			return settle(tidelog.Action_ACTION_ACK, delivery.Receipt, "")
		}
	}
}

// work handles deliveries from one broker until the count is reached and their settlements are durable.
func work(server string) error {
	// The pings find a broker that has frozen.
	pings := grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: 10 * time.Second, Timeout: 5 * time.Second})
	connection, err := grpc.Dial(server, grpc.WithInsecure(), pings, grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(9<<20)))
	if err != nil {
		return err
	}
	defer connection.Close()
	stream, err := tidelog.NewSubscriptionsClient(connection).Work(context.Background())
	if err != nil {
		return err
	}
	// With a credit of one, no message waits here while its time runs. Here and below, Recv reports why a stream has failed.
	open := &tidelog.Open{Topic: *topic, Subscription: *subscription, Credit: &tidelog.Credit{Messages: 1}}
	_ = stream.Send(&tidelog.WorkRequest{Request: &tidelog.WorkRequest_Open{Open: open}})
	var visibility time.Duration
	for {
		response, err := stream.Recv()
		if err == io.EOF {
			return nil
		} else if err != nil {
			return err
		}
		if timeout := response.GetOpened().GetSettings().GetVisibilityTimeout(); timeout != nil {
			visibility = timeout.AsDuration()
		}
		for _, delivery := range response.GetReceived().GetDeliveries() {
			if *count == 0 {
				break
			}
			settlement := attempt(stream, delivery, visibility)
			if *count--; *count == 0 {
				_ = stream.Send(&tidelog.WorkRequest{Request: &tidelog.WorkRequest_Credit{Credit: &tidelog.Credit{}}})
			}
			_ = stream.Send(settlement)
		}
		if *count == 0 {
			// The broker answers what it has been sent, and ends the stream.
			_ = stream.CloseSend()
		}
	}
}

func main() {
	flag.Parse()
	brokers := strings.Split(*servers, ",")
	for turn := 0; *count > 0; turn++ {
		// What a broken stream has left unsettled is delivered again.
		if err := work(brokers[turn%len(brokers)]); status.Code(err) == codes.Unavailable {
			log.Printf("trying the next broker: %v", err)
			time.Sleep(200 * time.Millisecond)
		} else if err != nil {
			log.Fatal(err)
		}
	}
}
