<?xml version="1.0" encoding="UTF-8"?>
<!-- The jars of ElasticMQ's server. Maven only fetches them. -->
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>tidelog</groupId>
  <artifactId>elasticmq</artifactId>
  <version>0</version>
  <packaging>pom</packaging>

  <properties>
    <elasticmq.version>1.7.1</elasticmq.version>
  </properties>

  <dependencies>
    <dependency>
      <groupId>org.elasticmq</groupId>
      <artifactId>elasticmq-server_2.13</artifactId>
      <version>${elasticmq.version}</version>
    </dependency>
  </dependencies>
</project>
