<!-- Names the jars of Neo4j Community Edition (GPL-3.0). Tests run it as a separate process; nothing links to it. -->
<project>
  <modelVersion>4.0.0</modelVersion>
  <groupId>ballast.tests</groupId>
  <artifactId>neo4j-jars</artifactId>
  <version>0</version>
  <packaging>pom</packaging>
  <dependencies>
    <dependency>
      <groupId>org.neo4j</groupId>
      <artifactId>neo4j</artifactId>
      <version>5.26.30</version>
    </dependency>
  </dependencies>
</project>
