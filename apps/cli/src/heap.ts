import { setFlagsFromString } from 'node:v8';

// Nearly all that we allocate dies young. V8 would keep that generation small, and collect it hundreds of times a second.
setFlagsFromString('--semi-space-growth-factor=16');
