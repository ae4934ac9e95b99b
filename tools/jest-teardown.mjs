export default () => globalThis.kafka.stop();
