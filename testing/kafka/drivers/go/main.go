// Drives a client library of Go. Arguments: NAME BOOTSTRAP TOPIC GROUP REPLICAS.
package main

import (
	"io"
	"log"
	"os"
	"strconv"
	"strings"
	"time"
)

const partitions = 3

type target struct {
	brokers      []string
	topic, group string
	replicas     int16
}

// A library does each step of a run, and ends the process if one fails for good.
type library interface {
	createTopic()
	// startConsumer returns what closes the consumer.
	startConsumer(*ledger) func()
	// publish returns when each of the messages has been confirmed or given up.
	publish(<-chan message, *ledger)
	// committed has an offset for each partition of the topic.
	committed() map[int32]int64
}

type message struct{ key, body string }

func main() {
	replicas, err := strconv.ParseInt(os.Args[5], 10, 16)
	check("reading the number of replicas", err)
	to := target{strings.Split(os.Args[2], ","), os.Args[3], os.Args[4], int16(replicas)}
	client := map[string]library{
		"franz-go":      franz{to},
		"sarama":        saramaClient{to, false},
		"sarama-pinned": saramaClient{to, true},
	}[os.Args[1]]

	book := newLedger()
	client.createTopic()
	closeConsumer := client.startConsumer(book)
	client.publish(messagesUntilInputEnds(), book)
	book.waitUntilAllRead()
	closeConsumer()
	for partition, offset := range client.committed() {
		say("committed", partition, offset)
	}
}

func messagesUntilInputEnds() <-chan message {
	ended, messages := make(chan struct{}), make(chan message)
	go func() {
		_, err := io.Copy(io.Discard, os.Stdin)
		check("reading standard input", err)
		close(ended)
	}()
	go func() {
		defer close(messages)
		for number := 0; ; number++ {
			select {
			case <-ended:
				return
			case <-time.After(100 * time.Millisecond):
				messages <- message{strconv.Itoa(number % 7), strconv.Itoa(number)}
			}
		}
	}()
	return messages
}

func check(doing string, err error) {
	if err != nil {
		log.Fatalf("%s: %v", doing, err)
	}
}
