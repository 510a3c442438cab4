// Reads a topic as a member of a group, at least once. Start as many as you like:
//
//	go run ./group_member --server 127.0.0.1:7650 --group billing --topic orders
package main

import (
	"context"
	"flag"
	"fmt"
	"io"
	"log"
	"math"
	"time"

	"google.golang.org/grpc"

	tidelog "tidelog/v1"
)

const heartbeatInterval = time.Second

func handle(message *tidelog.StoredMessage) {
	fmt.Printf("partition %d offset %d: %s\n", message.Partition, message.Offset, message.Body)
}

// send is the stream's only writer, so the heartbeats go on while handle works.
func send(stream tidelog.Groups_JoinClient, requests <-chan *tidelog.JoinRequest) {
	for {
		request := &tidelog.JoinRequest{Request: &tidelog.JoinRequest_Heartbeat{Heartbeat: &tidelog.Heartbeat{}}}
		select {
		case request = <-requests:
		case <-time.After(heartbeatInterval):
		case <-stream.Context().Done():
			return
		}
		// Recv reports why a stream has failed.
		_ = stream.Send(request)
	}
}

// beAMember handles messages until there have been count, and leaves.
func beAMember(broker tidelog.GroupsClient, group, topic string, count int) error {
	membership, end := context.WithCancel(context.Background())
	defer end()
	stream, err := broker.Join(membership)
	if err != nil {
		return err
	}
	// It has room for the answers to one event, should the stream fail while that is handled.
	requests := make(chan *tidelog.JoinRequest, 2)
	hello := &tidelog.Hello{Group: group, Topics: []string{topic}}
	poll := &tidelog.JoinRequest{Request: &tidelog.JoinRequest_Poll{Poll: &tidelog.Poll{}}}
	requests <- &tidelog.JoinRequest{Request: &tidelog.JoinRequest_Hello{Hello: hello}}
	requests <- poll
	go send(stream, requests)

	for {
		response, err := stream.Recv()
		if err == io.EOF {
			return nil
		} else if err != nil {
			return err
		}
		switch event := response.Event.(type) {
		case *tidelog.JoinResponse_Assignment:
			// All that came before is handled and committed, so whatever this takes away can go at once.
			accept := &tidelog.Accept{Assignment: event.Assignment.Number}
			requests <- &tidelog.JoinRequest{Request: &tidelog.JoinRequest_Accept{Accept: accept}}
		case *tidelog.JoinResponse_Missed:
			log.Printf("retention has removed %d unread messages", event.Missed.Count)
		case *tidelog.JoinResponse_Messages:
			for _, message := range event.Messages.Messages {
				handle(message)
				count--
			}
			commit := &tidelog.Commit{Offsets: []*tidelog.PartitionOffset{event.Messages.NextOffset}}
			requests <- &tidelog.JoinRequest{Request: &tidelog.JoinRequest_Commit{Commit: commit}}
			if count > 0 {
				requests <- poll
			} else {
				requests <- &tidelog.JoinRequest{Request: &tidelog.JoinRequest_Leave{Leave: &tidelog.Leave{}}}
			}
		}
	}
}

func main() {
	server := flag.String("server", "127.0.0.1:7650", "any broker, as HOST:PORT")
	group := flag.String("group", "billing", "the group to join")
	topic := flag.String("topic", "orders", "what to read")
	count := flag.Int("count", math.MaxInt, "leave after at least this many messages")
	flag.Parse()

	connection, err := grpc.Dial(*server, grpc.WithInsecure())
	if err != nil {
		log.Fatal(err)
	}
	defer connection.Close()
	if err := beAMember(tidelog.NewGroupsClient(connection), *group, *topic, *count); err != nil {
		log.Fatal(err)
	}
}
