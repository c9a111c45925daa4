import { importShards } from 'keyshard';

export default importShards({ key: 'sessions', count: 8, shards: 4 });
