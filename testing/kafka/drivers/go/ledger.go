package main

import (
	"fmt"
	"log"
	"sync"
)

// A ledger prints what happens to messages, and knows which confirmed ones are still unread.
type ledger struct {
	changed      *sync.Cond
	seen, unread map[string]bool
}

func newLedger() *ledger {
	return &ledger{sync.NewCond(new(sync.Mutex)), map[string]bool{}, map[string]bool{}}
}

func say(words ...any) {
	fmt.Println(words...)
}

func (l *ledger) confirmed(partition int32, offset int64, body string) {
	l.changed.L.Lock()
	defer l.changed.L.Unlock()
	say("confirmed", partition, offset, body)
	if !l.seen[body] {
		l.unread[body] = true
	}
}

func (l *ledger) failed(body string, cause error) {
	log.Printf("publishing %s: %v", body, cause)
	say("failed", body)
}

func (l *ledger) read(partition int32, offset int64, body string) {
	l.changed.L.Lock()
	defer l.changed.L.Unlock()
	say("read", partition, offset, body)
	l.seen[body] = true
	delete(l.unread, body)
	l.changed.Broadcast()
}

func (l *ledger) assigned(partitions []int32) {
	if len(partitions) > 0 {
		say("assigned")
	}
}

func (l *ledger) waitUntilAllRead() {
	l.changed.L.Lock()
	defer l.changed.L.Unlock()
	for len(l.unread) > 0 {
		l.changed.Wait()
	}
}
