apiVersion: v2
name: walbus
description: PostgreSQL logical replication through Kafka
version: 0.1.0
appVersion: 0.1.0
