package shop;

import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.springframework.boot.ApplicationRunner;
import org.springframework.boot.SpringApplication;
import org.springframework.boot.autoconfigure.SpringBootApplication;
import org.springframework.context.annotation.Bean;
import org.springframework.kafka.annotation.KafkaListener;
import org.springframework.kafka.config.TopicBuilder;
import org.springframework.kafka.core.KafkaAdmin;
import org.springframework.kafka.core.KafkaTemplate;
import org.springframework.kafka.listener.DeadLetterPublishingRecoverer;
import org.springframework.kafka.listener.DefaultErrorHandler;
import org.springframework.util.backoff.FixedBackOff;

/** Places 30 orders and ships them. Every fifth fails three times, and becomes a dead letter. */
@SpringBootApplication
public class Shop {
    private final KafkaTemplate<String, String> template;

    Shop(KafkaTemplate<String, String> template) {
        this.template = template;
    }

    public static void main(String[] args) {
        SpringApplication.run(Shop.class, args);
    }

    @Bean
    KafkaAdmin.NewTopics topics() {
        return new KafkaAdmin.NewTopics(
                TopicBuilder.name("orders").partitions(3).config("retention.ms", "86400000").build(),
                TopicBuilder.name("orders-dlt").partitions(3).build(),
                TopicBuilder.name("shipments").partitions(2).compact().build());
    }

    @Bean
    DefaultErrorHandler errorHandler() {
        return new DefaultErrorHandler(new DeadLetterPublishingRecoverer(template), new FixedBackOff(0, 2));
    }

    @Bean
    ApplicationRunner placeOrders() {
        return arguments -> {
            for (int number = 0; number < 30; number++) {
                template.send("orders", "order-" + number, Integer.toString(number)).join();
            }
        };
    }

    @KafkaListener(topics = "orders", groupId = "shipping")
    void ship(ConsumerRecord<String, String> order) {
        System.out.println("attempt at " + order.key());
        if (Integer.parseInt(order.value()) % 5 == 0) {
            throw new IllegalStateException("out of stock");
        }
        template.send("shipments", order.key(), "shipped " + order.value()).join();
    }
}
