// Publishes payments so that each is stored once, however often it is sent. Run it twice:
//
//	go run ./publish_once --server 127.0.0.1:7650 --topic orders 17 18
package main

import (
	"context"
	"flag"
	"fmt"
	"log"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	tidelog "tidelog/v1"
)

const (
	attemptTime = 10 * time.Second
	pause       = 200 * time.Millisecond
	// Well within the five minutes for which a partition remembers an id.
	patience = time.Minute
)

// publishOnce returns once a majority of bookies has the message on disk, from this attempt or from an earlier one.
func publishOnce(broker tidelog.MessagesClient, topic string, message *tidelog.Message) (*tidelog.PublishResult, error) {
	request := &tidelog.PublishRequest{Topic: topic, Messages: []*tidelog.Message{message}}
	for deadline := time.Now().Add(patience); ; time.Sleep(pause) {
		attempt, cancel := context.WithTimeout(context.Background(), attemptTime)
		answer, err := broker.Publish(attempt, request)
		cancel()
		if err == nil {
			return answer.Results[0], nil
		}
		// After the first two, the message may have been stored. Its id is what makes another attempt safe.
		code := status.Code(err)
		passes := code == codes.Unavailable || code == codes.DeadlineExceeded || code == codes.ResourceExhausted
		if !passes || time.Now().After(deadline) {
			return nil, err
		}
		log.Printf("trying again: %v", err)
	}
}

func main() {
	server := flag.String("server", "127.0.0.1:7650", "any broker, as HOST:PORT")
	topic := flag.String("topic", "orders", "where to publish")
	flag.Parse()

	connection, err := grpc.Dial(*server, grpc.WithInsecure())
	if err != nil {
		log.Fatal(err)
	}
	defer connection.Close()

	for _, order := range flag.Args() {
		// The id names the event. A random one would be another after a restart of this program.
		id := proto.String("order-" + order + "-paid")
		message := &tidelog.Message{Id: id, Key: []byte("order-" + order), Body: []byte("paid")}
		result, err := publishOnce(tidelog.NewMessagesClient(connection), *topic, message)
		if err != nil {
			log.Fatal(err)
		}
		when := "now"
		if result.Duplicate {
			when = "already"
		}
		fmt.Printf("order %s: %s at offset %d\n", order, when, result.GetOffset())
	}
}
