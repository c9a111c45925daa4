import { shardHash } from 'keyshard';

export default shardHash({ match: 'cart:*', minSize: 5000, shards: 'auto' });
