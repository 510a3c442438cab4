<?xml version="1.0" encoding="UTF-8"?>
<!-- The jars of Pulsar's broker, with BookKeeper, ZooKeeper and the Java client. Maven only fetches them. -->
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>tidelog</groupId>
  <artifactId>pulsar</artifactId>
  <version>0</version>
  <packaging>pom</packaging>

  <properties>
    <pulsar.version>4.2.4</pulsar.version>
  </properties>

  <dependencyManagement>
    <dependencies>
      <dependency>
        <groupId>org.apache.pulsar</groupId>
        <artifactId>pulsar</artifactId>
        <version>${pulsar.version}</version>
        <type>pom</type>
        <scope>import</scope>
      </dependency>
    </dependencies>
  </dependencyManagement>

  <dependencies>
    <dependency>
      <groupId>org.apache.pulsar</groupId>
      <artifactId>pulsar-broker</artifactId>
      <version>${pulsar.version}</version>
    </dependency>
  </dependencies>
</project>
