// Reads a topic as a member of a group, at least once. It keeps its partitions through slow messages, and through the
// death of its broker. Start as many as you like:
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
	"strings"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/status"

	tidelog "tidelog/v1"
)

const heartbeatInterval = time.Second

var (
	servers = flag.String("server", "127.0.0.1:7650", "brokers to try in turn, as HOST:PORT,...")
	group   = flag.String("group", "billing", "the group to join")
	topic   = flag.String("topic", "orders", "what to read")
	count   = flag.Int("count", math.MaxInt, "leave after at least this many messages")
)

func handle(message *tidelog.StoredMessage) {
	fmt.Printf("partition %d offset %d: %s\n", message.Partition, message.Offset, message.Body)
}

// send is the stream's only writer, so the heartbeats go on while handle works.
func send(stream tidelog.Groups_JoinClient, requests <-chan *tidelog.JoinRequest) {
	for {
		request, isOpen := &tidelog.JoinRequest{Request: &tidelog.JoinRequest_Heartbeat{Heartbeat: &tidelog.Heartbeat{}}}, true
		select {
		case request, isOpen = <-requests:
		case <-time.After(heartbeatInterval):
		}
		if !isOpen {
			return
		}
		// Recv reports why a stream has failed.
		_ = stream.Send(request)
	}
}

// beAMember handles messages from one broker until the count is reached, and leaves. It notes the member's id in hello.
func beAMember(server string, hello *tidelog.Hello) error {
	// The pings find a broker that has frozen.
	pings := grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: 10 * time.Second, Timeout: 5 * time.Second})
	connection, err := grpc.Dial(server, grpc.WithInsecure(), pings, grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(9<<20)))
	if err != nil {
		return err
	}
	defer connection.Close()
	stream, err := tidelog.NewGroupsClient(connection).Join(context.Background())
	if err != nil {
		return err
	}
	_ = stream.Send(&tidelog.JoinRequest{Request: &tidelog.JoinRequest_Hello{Hello: hello}})
	requests := make(chan *tidelog.JoinRequest)
	defer close(requests)
	go send(stream, requests)
	poll := &tidelog.JoinRequest{Request: &tidelog.JoinRequest_Poll{Poll: &tidelog.Poll{}}}
	requests <- poll

	for {
		response, err := stream.Recv()
		if err == io.EOF {
			return nil
		} else if err != nil {
			return err
		}
		switch event := response.Event.(type) {
		case *tidelog.JoinResponse_Assignment:
			hello.MemberId = event.Assignment.MemberId
			// All that came before is handled and committed, so whatever this takes away can go at once.
			accept := &tidelog.Accept{Assignment: event.Assignment.Number}
			requests <- &tidelog.JoinRequest{Request: &tidelog.JoinRequest_Accept{Accept: accept}}
		case *tidelog.JoinResponse_Missed:
			log.Printf("retention has removed %d unread messages", event.Missed.Count)
		case *tidelog.JoinResponse_Messages:
			for _, message := range event.Messages.Messages {
				handle(message)
				*count--
			}
			commit := &tidelog.Commit{Offsets: []*tidelog.PartitionOffset{event.Messages.NextOffset}}
			requests <- &tidelog.JoinRequest{Request: &tidelog.JoinRequest_Commit{Commit: commit}}
			if *count > 0 {
				requests <- poll
			} else {
				requests <- &tidelog.JoinRequest{Request: &tidelog.JoinRequest_Leave{Leave: &tidelog.Leave{}}}
			}
		}
	}
}

func isLost(err error) bool {
	for _, detail := range status.Convert(err).Details() {
		if info, ok := detail.(*errdetails.ErrorInfo); ok && info.Reason == "member_lost" {
			return true
		}
	}
	return false
}

func main() {
	flag.Parse()
	brokers, hello := strings.Split(*servers, ","), &tidelog.Hello{Group: *group, Topics: []string{*topic}}
	for turn := 0; *count > 0; turn++ {
		// Under its id the member keeps its partitions, and goes on at their committed offsets.
		if err := beAMember(brokers[turn%len(brokers)], hello); isLost(err) {
			log.Print("the partitions have gone to others; joining again")
			hello.MemberId = 0
		} else if status.Code(err) == codes.Unavailable {
			log.Printf("trying the next broker: %v", err)
			time.Sleep(200 * time.Millisecond)
		} else if err != nil {
			log.Fatal(err)
		}
	}
}
